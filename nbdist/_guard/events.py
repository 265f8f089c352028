"""The events of distributed operations. Training's features reach them through `_training/events.py`."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from nbdist._guard.records import Record
from nbdist._process.events import Event, Span

sending: Span[[object], Record] = Span()
"""An operation is about to be posted, with the tensors that it sends. The outcome is its record.

A peer does not wait for this operation yet, so this is the place to wait for the GPU.
"""

operation: Event[[Record, FrameType | None, Sequence[Any]]] = Event()
"""An operation has been counted, and has not reached its backend. It comes with its caller's frame and arguments.

The record's `issuer` names the library that has issued it, and is empty for the user's own.
"""

waiting: Event[[]] = Event()
"""This comes before each operation, and again and again during a wait for one. An interceptor may end that wait."""

stream_wait: Span[[int, Sequence[Record]], None] = Span()
"""The stream with this handle is told to wait for an event, and so for these operations on another stream."""

connected: Event[[torch.device]] = Event()
"""NCCL has made a group's communicator on this GPU. This comes on a background thread, with a stream of its own."""

before_abort: Event[[]] = Event()
"""NCCL will be aborted, which lets the kernels that are queued behind it run. This may come on any thread."""

before_released: Event[[]] = Event()
"""A thread is about to raise because of a release, so the user's clean-up code may run next."""

saving: Span[[object, object, Any], bool] = Span()
"""torch.save is called, with this value, file and pickle module. The outcome is True once it has written the file."""

before_save: Event[[object, Any]] = Event()
"""torch.save will open its file while NCCL's kernels are pending. This has the value and the pickle module."""
