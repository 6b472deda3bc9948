"""What `explain` and `profile` make of the record of a call."""

from plait.reports.explanation import Explanation
from plait.reports.profile import Profile

__all__ = ["Explanation", "Profile"]
