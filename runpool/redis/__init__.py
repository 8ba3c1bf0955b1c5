"""Limits shared by many processes through Redis. Needs the ``redis`` extra."""

from ._limiter import RedisLimiter
from ._link import StoreUnavailable
from ._remote import LeaseLost

__all__ = ["LeaseLost", "RedisLimiter", "StoreUnavailable"]
