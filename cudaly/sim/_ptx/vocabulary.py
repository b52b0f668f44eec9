"""Words of the PTX ISA, which tell valid PTX that the simulator lacks from PTX that no driver would take."""

import re

_OPCODES = """
    abs activemask add addc alloca and applypriority atom bar barrier bfe bfi bfind bmsk bra brev brkpt brx call
    clusterlaunchcontrol clz cnot copysign cos cp createpolicy cvt cvta discard div dp2a dp4a elect ex2 exit fence fma
    fns getctarank griddepcontrol isspacep istypep ld ldmatrix ldu lg2 lop3 mad mad24 madc mapa match max mbarrier
    membar min mma mov movmatrix mul mul24 multimem nanosleep neg not or pmevent popc prefetch prefetchu prmt rcp red
    redux rem ret rsqrt sad selp set setmaxnreg setp shf shfl shl shr sin slct sqrt st stackrestore stacksave stmatrix
    sub subc suld suq sured sust szext tanh tcgen05 tensormap testp tex tld4 trap txq vabsdiff vabsdiff2 vabsdiff4 vadd
    vadd2 vadd4 vavrg2 vavrg4 vmad vmax vmax2 vmax4 vmin vmin2 vmin4 vote vset vset2 vset4 vshl vshr vsub vsub2 vsub4
    wgmma wmma xor
"""
OPCODES = frozenset(_OPCODES.split())

UNREAD_DIRECTIVES = frozenset(
    {".alias", ".attribute", ".blocksareclusters", ".reg", ".samplerref", ".surfref", ".tex", ".texref"}
)
"""Those that are valid in some place where the parser does not read them."""

is_special_register = re.compile(
    r"%(n?(tid|ctaid|warpid|smid|clusterid)|gridid|cluster_\w+|is_explicit_cluster|clock_hi|globaltimer_(lo|hi)"
    r"|pm[0-7](_64)?|envreg[0-9]+|aggr_smem_size|reserved_smem_offset\w+|current_graph_exec)(\.\w)?"
).fullmatch

is_system_function = re.compile(r"_*cuda\w+|__\w+").fullmatch
"""Whether the driver may supply a function that a module only declares."""
