"""What daskrig needs from the operating system. Nothing here knows of clusters.

clock       a time that never jumps
collector   pause the garbage collector
commands    run one of the site's commands, with a deadline
condition   a lock's condition that survives Ctrl-C
disk        sync a file or a folder
driver_job  when a submitted script's job ends
exits       close open clusters when the driver exits or is signalled
files       private files and folders, and the ends of logs
gpus        which of a machine's GPUs a worker may see
imports     import the Dask packages sooner
nans        pickle `np.nan` so that it arrives as itself
network     this machine's addresses
packages    the versions of installed packages
polling     look again and again, until a deadline
processes   measure and end a process with its descendants
secrets     mask credentials in text that is stored
"""
