import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_a_wheel_installs_one_name_and_runs_beside_a_users_own_data_py(tmp_path):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    for name in "qpnet", "data", "evo":  # Without the two links, as in a clone on Windows.
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("data", "evo", "__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"qpnet"}
    shipped = {path.relative_to(site) for path in site.glob("qpnet/**/*") if path.is_file()}
    assert {path.relative_to(source) for path in source.glob("qpnet/**/*") if path.is_file()} <= shipped

    home.mkdir()
    (home / "data.py").write_text("raise RuntimeError('the user’s own')", "utf-8")
    code = f"import sys; sys.path.insert(1, {str(site)!r})\n"
    code += "import qpnet.data.loading as a, qpnet.evo.rules as b; print(a, b)"
    found = subprocess.run([sys.executable, "-c", code], cwd=home, check=True, capture_output=True, text=True).stdout
    assert found.count(str(site)) == 2
