"""The policies that several tests use, and the words by which they know the gateway's own text."""

MARK = "[Arrestor]"
LOOP_REASON = "called 5 times consecutively"

NO_RECURSIVE_RM = {
    "id": "no-recursive-rm",
    "planes": ["local"],
    "when": r"command.matches('\\brm +-r')",
    "action": "deny",
    "message": "Move it to the bin instead",
}
ASK_BEFORE_RELEASE = {
    "id": "ask-before-release",
    "planes": ["local"],
    "when": "command.contains('release')",
    "action": "require-approval",
}
