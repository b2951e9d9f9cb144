"""What a worker trains with: its job, its data, its learner and its optimizer."""
