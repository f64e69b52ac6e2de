"""Regression of one outcome: observations, priors, fitting, prediction and draws."""
