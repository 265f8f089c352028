"""What the command line offers: doctor, ps, demo and export."""
