"""Starting, watching, restarting and stopping the simulator servers on this machine.

`launch_commands` builds a server's command line, `control` starts, stops and restarts it, and `record` keeps the list
of started servers on disk. `selection` chooses the servers that a command uses, and `gpus` lists the GPUs.
"""
