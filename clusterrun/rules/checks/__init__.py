"""Whether a running program does what the job assumes: resumes, takes its batch, and trains as one."""
