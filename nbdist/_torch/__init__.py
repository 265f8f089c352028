"""Every patch and private name of torch. A new release of torch should touch no other folder."""
