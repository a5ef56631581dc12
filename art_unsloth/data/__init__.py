"""Task files and data sets -> rows -> tasks, and the split into training and evaluation."""
