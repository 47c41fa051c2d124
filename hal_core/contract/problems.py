"""The problems of contract version 1, under the module's name that it gave them."""

from hal_core.contract.operations._epilogue import Activation as Activation
from hal_core.contract.operations.conv import ConvProblem as ConvProblem, Direction as Direction
from hal_core.contract.operations.elementwise import (
    ElementwiseKind as ElementwiseKind,
    ElementwiseProblem as ElementwiseProblem,
)
from hal_core.contract.operations.matmul import MatmulProblem as MatmulProblem
from hal_core.contract.operations.pool import PoolKind as PoolKind, PoolProblem as PoolProblem
from hal_core.contract.operations.softmax import SoftmaxProblem as SoftmaxProblem
from hal_core.contract.problem import Problem as Problem
