"""How much the processes of a pool grow."""


def measure(processes):
    return {
        "MB": [process.memory_info().rss >> 20 for process in processes],
        "descriptors": [process.num_fds() for process in processes],
        "threads": [process.num_threads() for process in processes],
    }


def findings(title, before, after, allowed):
    growth = {key: max(b - a for a, b in zip(before[key], after[key], strict=True)) for key in allowed}
    print(f"{title}: the largest growth of any process was {growth}")
    return [f"{title}: {key} grew from {before[key]} to {after[key]}" for key in allowed if growth[key] > allowed[key]]
