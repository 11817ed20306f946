"""The error for a user's mistake."""


class UserError(ValueError):
    """Something the user can put right. The message names the file, row or option, and what to do about it."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
