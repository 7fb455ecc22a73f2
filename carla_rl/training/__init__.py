"""Training: the Trainer, the actors, learner and evaluator that it runs, and their logging and checkpoints."""
