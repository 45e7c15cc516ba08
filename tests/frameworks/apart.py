"""The test files that need a pytest of their own, because they import the frameworks through in_process.py.

SpeechBrain's import changes torch's loaders for good, and leaves lazy modules that fail when Hypothesis looks at them.
"""

from pathlib import Path

FILES = sorted(path for path in Path(__file__).parent.glob("test_*.py") if "frameworks.in_process" in path.read_text())
