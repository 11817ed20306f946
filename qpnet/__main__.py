from qpnet.cli import main

raise SystemExit(main())
