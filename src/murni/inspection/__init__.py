"""Seeing into the compiler: what it made of a function, and where that spends its time."""

from murni.inspection._explain import Explanation, explain
from murni.inspection._profile import Profile, profile

__all__ = ["Explanation", "Profile", "explain", "profile"]
