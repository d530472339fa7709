"""Makes derivatives follow the trend through contacts and limits. No value changes.

A force jumps in the substep where its constraint begins or ends. So an outcome is a fine saw, with a tooth for each
substep that an impact can fall in. Its trend follows from this: a start that is one substep later gives the same motion
one substep later. Derivatives must then take the last substep's change of state to this one's, as secants do.
"""
