"""Other tools' formats and interfaces."""
