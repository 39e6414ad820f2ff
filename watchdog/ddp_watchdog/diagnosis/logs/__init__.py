"""The diagnosis of a job from its logs and dumps. It claims no more than they prove."""
