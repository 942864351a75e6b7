"""What daskrig needs from the operating system. Nothing here knows of clusters.

clock       a time that never jumps
collector   pause the garbage collector
commands    run one of the site's commands, with a deadline
driver_job  when a submitted script's job ends
exits       close open clusters when the driver exits or is signalled
files       private files and folders, and the ends of logs
imports     import the Dask packages sooner
network     this machine's addresses
processes   measure and end a process with its descendants
secrets     mask credentials in text that is stored
"""
