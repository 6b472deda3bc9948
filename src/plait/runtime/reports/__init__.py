"""What `explain` and `profile` make of the record of a call."""

from plait.runtime.reports.explanation import Explanation
from plait.runtime.reports.profile import Profile

__all__ = ["Explanation", "Profile"]
