"""Emit LLVM functions, control flow and memory accesses. Parameters are 64-bit integers, and offsets are in bytes."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

from llvmlite import ir

from deltaprop.backends.cpu.codegen.abi import WORD_BYTES, KernelInvocation, MatrixPointer, StepContext, sizeof
from deltaprop.backends.cpu.codegen.target import CpuTarget
from deltaprop.backends.cpu.codegen.values import I8, I32, I64, Float, Int, LlvmValue, call_intrinsic, get_float_type

type Emitter = Callable[..., Int | None]


class LlvmModule:
    """The functions of one kernel, for one target and one floating-point width."""

    def __init__(self, target: CpuTarget, itemsize: int) -> None:
        self.ir, self.target, self.itemsize = ir.Module(), target, itemsize

    def define_function(self, emit: Emitter, *constants: Hashable, symbol: str = "") -> Any:
        """Define a function whose body is `emit(*constants, builder, *parameters)`. Export it if it has a `symbol`.

        The parameters of `emit` that follow `builder` are either `Int`s or a single `KernelInvocation`.
        """
        annotations = [parameter.annotation for parameter in signature(emit).parameters.values()][len(constants) + 1 :]
        is_kernel = annotations == [KernelInvocation]
        function_type = ir.FunctionType(I64, [I64] * len(KernelInvocation._fields if is_kernel else annotations))
        function = ir.Function(self.ir, function_type, symbol or self.ir.get_unique_name("subroutine"))
        function.attributes.add("nounwind")
        if not symbol:
            function.linkage = "internal"
            function.attributes.add("noinline")  # Allocate registers for each inner loop separately.
        builder = FunctionBuilder(self, ir.IRBuilder(function.append_basic_block()))
        parameters = [Int(builder.llvm, argument) for argument in function.args]
        result = emit(*constants, builder, *([KernelInvocation(*parameters)] if is_kernel else parameters))
        builder.llvm.ret(I64(0) if result is None else result.ir)
        return function


class StackVariable[V: LlvmValue]:
    """A mutable local variable, which LLVM promotes to a register."""

    def __init__(self, initial: V) -> None:
        self._initial = initial
        with initial.llvm.goto_entry_block():
            self._slot = initial.llvm.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> V:
        return self._initial.wrap(self._initial.llvm.load(self._slot))

    @value.setter
    def value(self, value: V) -> None:
        self._initial.llvm.store(value.ir, self._slot)


class FunctionBuilder:
    """Appends instructions to one function. `llvm` is the underlying `IRBuilder`."""

    def __init__(self, module: LlvmModule, llvm: Any) -> None:
        self.module, self.llvm, self.target, self.itemsize = module, llvm, module.target, module.itemsize
        self.vector_bytes, self.lanes = self.target.vector_bytes, self.target.vector_bytes // self.itemsize
        self.zeros = Float(llvm, ir.VectorType(get_float_type(self.itemsize), self.lanes)(None))
        self.lane_indices = Int(llvm, ir.VectorType(I32, self.lanes)(list(range(self.lanes))))

    def to_word(self, value: Int | int) -> Int:
        return value if isinstance(value, Int) else Int(self.llvm, I64(value))

    def declare_word(self, initial: Int | int = 0) -> StackVariable[Int]:
        return StackVariable(self.to_word(initial))

    def mask_first_lanes(self, count: Int) -> Int:
        return self.lane_indices < count.cast("trunc", I32).splat(self.lanes)

    def if_then(self, condition: Int) -> Any:
        return self.llvm.if_then(condition.ir)

    def if_else(self, condition: Int) -> Any:
        return self.llvm.if_else(condition.ir)

    @contextmanager
    def while_loop(self, condition: Callable[[], Int]) -> Iterator[None]:
        header, body, exit_block = (self.llvm.append_basic_block() for _ in range(3))
        self.llvm.branch(header)
        self.llvm.position_at_end(header)
        self.llvm.cbranch(condition().ir, body, exit_block)
        self.llvm.position_at_end(body)
        yield
        self.llvm.branch(header)
        self.llvm.position_at_end(exit_block)

    @contextmanager
    def for_range(self, start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
        counter = self.declare_word(start)
        with self.while_loop(lambda: counter.value < stop):
            yield counter.value
            counter.value = Int(self.llvm, self.llvm.add(counter.value.ir, self.to_word(step).ir, flags=["nsw"]))

    def for_each_vector(self, start: Int | int, stop: Int, emit_body: Callable[[Int, Int | None], None]) -> None:
        """Emit a loop of `emit_body(column, None)` over full vectors, then `emit_body(column, mask)` for the tail."""
        tail_size = (stop - start) & (self.lanes - 1)
        with self.for_range(start, stop - tail_size, self.lanes) as column:
            emit_body(column, None)
        with self.if_then(tail_size > 0):
            emit_body(stop - tail_size, self.mask_first_lanes(tail_size))

    def call(self, function: Any, *arguments: Int | int) -> Int:
        """Call a function of the module, or the function at an address."""
        if isinstance(function, Int):
            function = self.llvm.inttoptr(function.ir, ir.FunctionType(I64, [I64] * len(arguments)).as_pointer())
        return Int(self.llvm, self.llvm.call(function, [self.to_word(argument).ir for argument in arguments]))

    def dispatch_call(self, functions: dict[int, Any], selector: Int, *arguments: Int | int) -> None:
        exit_block = self.llvm.append_basic_block()
        switch = self.llvm.switch(selector.ir, exit_block)
        for key, function in functions.items():
            switch.add_case(I64(key), block := self.llvm.append_basic_block())
            self.llvm.position_at_end(block)
            self.call(function, *arguments)
            self.llvm.branch(exit_block)
        self.llvm.position_at_end(exit_block)

    def get_pointer(self, pointee_type: Any, base: Int, offset: Int | int = 0) -> Any:
        """In inner loops, keep `base` invariant and vary `offset`: LLVM folds that into an addressing mode."""
        pointer = self.llvm.gep(self.llvm.inttoptr(base.ir, I8.as_pointer()), [self.to_word(offset).ir])
        return self.llvm.bitcast(pointer, pointee_type.as_pointer())

    def load_word(self, base: Int, offset: Int | int = 0) -> Int:
        return Int(self.llvm, self.llvm.load(self.get_pointer(I64, base, offset)))

    def load_words(self, base: Int, count: int) -> list[Int]:
        return [self.load_word(base, WORD_BYTES * index) for index in range(count)]

    def load_vector(self, base: Int, offset: Int | int = 0) -> Float:
        return Float(self.llvm, self.llvm.load(self.get_pointer(self.zeros.ir.type, base, offset), align=1))

    def load_splat(self, base: Int, offset: Int | int = 0) -> Float:
        scalar = self.llvm.load(self.get_pointer(get_float_type(self.itemsize), base, offset), align=1)
        return Float(self.llvm, scalar).splat(self.lanes)

    def gather_vector(self, element_type: Any, base: Int, offsets: Int) -> Any:
        vector = ir.VectorType(element_type, self.lanes)(None)
        for lane in map(I32, range(self.lanes)):
            offset = Int(self.llvm, self.llvm.extract_element(offsets.ir, lane)).cast("zext", I64)
            element = self.llvm.load(self.get_pointer(element_type, base, offset), align=1)
            vector = self.llvm.insert_element(vector, element, lane)
        return vector

    def store(self, value: LlvmValue, base: Int, offset: Int | int = 0) -> None:
        self.llvm.store(value.ir, self.get_pointer(value.ir.type, base, offset), align=1)

    def copy_float(self, source: Int, source_index: Int, target: Int, target_index: Int) -> None:
        value = self.load_splat(source, source_index * self.itemsize)
        self.store(value.shuffle([0]), target, target_index * self.itemsize)

    def prefetch(self, base: Int, offset: Int | int = 0) -> None:
        arguments = [self.get_pointer(I8, base, offset), I32(0), I32(3), I32(1)]  # Read, L1 locality, data cache.
        call_intrinsic(self.llvm, "prefetch.p0", ir.VoidType(), arguments)

    def load_struct[Struct](self, struct_type: type[Struct], address: Int) -> Struct:
        return struct_type(*self.load_words(address, sizeof(struct_type) // WORD_BYTES))

    def load_context(self, call: KernelInvocation) -> StepContext:
        return self.load_struct(StepContext, call.context)

    def load_arguments(
        self, call: KernelInvocation, matrices: int, scalars: int = 0
    ) -> tuple[list[MatrixPointer], list[Int]]:
        """Load an argument list of `matrices` matrix pointers followed by `scalars` words."""
        words = self.load_words(call.arguments, 2 * matrices + scalars)
        return [MatrixPointer(*words[2 * i : 2 * i + 2]) for i in range(matrices)], words[2 * matrices :]

    def store_fields(self, struct_type: Any, address: Int, **fields: Int | int) -> None:
        for name, value in fields.items():
            self.store(self.to_word(value), address, WORD_BYTES * struct_type._fields.index(name))

    def allocate_stack(self, byte_count: int) -> Int:
        with self.llvm.goto_entry_block():
            pointer = self.llvm.alloca(I64, byte_count // WORD_BYTES)
        return Int(self.llvm, self.llvm.ptrtoint(pointer, I64))
