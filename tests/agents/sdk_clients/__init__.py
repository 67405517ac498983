"""One conversation through each official SDK, behind a common face. None names its session."""
