"""Which nodes to cordon, and when to bring them back: suspect, cordoned, probation, in service.

Whatever must outlive the operator is in a Record on the Node. Memory holds the rest, and losing it
costs a pass, a repeated Event or a repeated probe.
"""

from trimtab_operator.policy.quarantine.settings import CordonSettings as CordonSettings
