"""Speed, memory and communication targets, each as a ratio against a baseline measured in the same run."""
