"""What the driver settles before any worker is asked. Start at `arguments`.

arguments   which axes are tiled, and the halo, size, boundary and scale of each
alignment   do several sources lie on the same pixels?
sizing      how large tiles are
where       which tiles are computed
lanes       in which order, and on which worker
"""
