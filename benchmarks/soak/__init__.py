"""Long runs that look for stalls, wrong values, wrong blame, false alarms and leaks."""
