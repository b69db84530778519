"""What a fit's Hessian gives: standard errors, tests, diagnostics, leave-one-out and posteriors."""
