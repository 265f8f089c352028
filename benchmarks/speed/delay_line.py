"""`delay_line.py TAP TAP SECONDS` passes packets between two tap devices, late, until its input closes."""

import collections
import contextlib
import fcntl
import os
import select
import struct
import sys
import time

TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x0002, 0x1000


def attach(name):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", name.encode(), IFF_TAP | IFF_NO_PI))
    return device


near, far, delay = attach(sys.argv[1]), attach(sys.argv[2]), float(sys.argv[3])
on_the_way = collections.deque()
print(flush=True)
with contextlib.suppress(OSError):  # the devices have been deleted
    while True:
        patience = max(0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
        ready = select.select([near, far, sys.stdin], [], [], patience)[0]
        if sys.stdin in ready:
            break
        for device in ready:
            on_the_way.append((time.monotonic() + delay, far if device == near else near, os.read(device, 1 << 16)))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            os.write(*on_the_way.popleft()[1:])
