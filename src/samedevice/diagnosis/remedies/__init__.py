"""The edits that may remove each cause, best first. Only a trial run proves one."""
