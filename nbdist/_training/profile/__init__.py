"""Records where the time of each step goes. `_diagnosis/profile` judges what is recorded here."""
