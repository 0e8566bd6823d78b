"""The life of a version: read it, bind its kernels, compile it, open its connections; and close them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from asyncflow.errors import Error, UnsupportedError
from asyncflow.frontend.interface import Interface, default_signature
from asyncflow.runtime import KernelScope
from asyncflow.runtime.waiting.kernels import python_ops
from asyncflow.serving import logs
from asyncflow.serving.children import LIGHT, Children
from asyncflow.serving.facilities import Facilities
from asyncflow.serving.models import compiling
from asyncflow.serving.models.batching import Batcher
from asyncflow.serving.models.candidates import Candidate
from asyncflow.serving.models.contract import Contract, Ports
from asyncflow.serving.models.ensembles import ensemble, reshaped
from asyncflow.serving.models.files import CODE_FILE
from asyncflow.serving.models.sources import Functions, model_file
from asyncflow.serving.models.statistics import Statistics
from asyncflow.serving.models.triton_config import Config
from asyncflow.serving.models.versions import Version
from asyncflow.serving.refusals import without_source_folders
from asyncflow.serving.settings import Settings
from asyncflow.serving.tf_serving.warmup import replay_warmup

# Long enough for the next of several versions that arrive together. It holds LLVM and the converters.
IDLE_COMPILER_SECONDS = 10.0


class CodeFailure(Error):
    """The user's code failed a load. Clients are told only `summary`, as the message may hold a secret."""

    def __init__(self, summary: str, message: str, may_pass: bool) -> None:
        super().__init__(message)
        self.summary, self.may_pass = summary, may_pass


class Loader:
    def __init__(
        self,
        open: Callable[[Path], Functions],
        facilities: Facilities,
        ops: Sequence[str] = (),
        workers: int = 1,
    ) -> None:
        self.facilities, self.settings = facilities, facilities.settings
        # Until there are requests to disturb, a child process would only make a load slower.
        self.is_serving = False
        self._open, self._ops, self._workers = open, ops, workers
        self._compiler = Children(1, IDLE_COMPILER_SECONDS)
        # One at a time, which bounds the memory and the cores that loads take.
        self._compiling = asyncio.Lock()
        self._unused_scope: KernelScope | None = None

    def try_ops(self) -> None:
        """So that a mistake in them ends the command. The first version with kernels keeps this import."""
        self._unused_scope = KernelScope()
        for source in self._ops:
            self._unused_scope.import_source(source)

    async def start_serving(self) -> None:
        self.is_serving = True
        scope, self._unused_scope = self._unused_scope, None
        if scope is not None:
            await self._in_place(scope.close)

    def stop_serving(self) -> None:
        self.is_serving = False
        self._compiler.close()

    async def load(self, name: str, number: int, found: Candidate) -> Version:
        scope, origin, config = KernelScope(), found.origin, found.config
        path, settings = None, config.applied_to(self.settings)
        if config.ignored:
            logs.warning("these parts of config.pbtxt have no effect here", model=name, parts=config.ignored)
        try:
            if config.steps:
                functions: Functions = {
                    "main": await asyncio.to_thread(ensemble, name, config, found.members)
                }
            elif isinstance(origin, Path):
                path = await asyncio.to_thread(model_file, origin, config.file_name)
                async with self._compiling:
                    functions = await self._read(path)
                if await asyncio.to_thread(_calls_kernels, functions):
                    scope = await self._imported(origin)
            else:
                scope = await self._imported(None)
                with scope.active(), _in_users_code():
                    functions = await asyncio.to_thread(origin)
            async with self._compiling:
                forms = await asyncio.to_thread(self._compile, name, functions, scope, found, settings)
            if settings.warmup_rounds:
                await asyncio.to_thread(compiling.try_out, name, forms)
            await self._open_connections(scope)

            statistics = Statistics()
            batchers = {
                each: Batcher(name, *forms[each], settings, self.facilities, statistics) for each in forms
            }
            ports = {each: Ports.of(each, forms[each][0]) for each in forms}
            refused = {} if config.signature else getattr(functions, "refused", {})
            reasons = {each: public_text(refused[each], path) for each in refused}
            contract = Contract(name, number, ports, reasons, settings.max_request_bytes)
            version = Version(
                contract, path, batchers, scope, settings, self.facilities, statistics, config, found.members
            )
            await replay_warmup(version)
            return version
        except BaseException:
            await self._in_place(scope.close)
            raise

    async def close(self, version: Version) -> None:
        await self._in_place(version.scope.close)
        version.signatures.clear()

    async def _read(self, path: Path) -> Functions:
        """Converting and compiling hold the GIL for seconds, so a child does them while requests come."""
        recipe, converts = None, path.suffix.lower() != ".afb"
        if self.is_serving and (converts or (await asyncio.to_thread(path.stat)).st_size > LIGHT):
            recipe = await self._compiler.run(float("inf"), compiling.precompile, self._open, path, converts)
        return await asyncio.to_thread(compiling.reopened, self._open, path, recipe)

    async def _imported(self, folder: Path | None) -> KernelScope:
        scope, self._unused_scope = self._unused_scope or KernelScope(), None

        def import_all() -> None:
            for source in self._ops:
                scope.import_source(source)
            if self.settings.allow_code and folder is not None and (folder / CODE_FILE).is_file():
                scope.import_source(folder / CODE_FILE)

        with _in_users_code():
            await asyncio.to_thread(import_all)
        return scope

    def _compile(
        self, name: str, functions: Functions, scope: KernelScope, found: Candidate, settings: Settings
    ) -> dict[str, compiling.Forms]:
        if isinstance(found.origin, Path) and not found.members:
            _bind_kernels(functions, scope, found.origin, settings.allow_code)
            functions = _as_configured(functions, found.config)
        interfaces = compiling.interfaces_of(functions, scope)
        for signature, interface in interfaces.items():
            self._require_one_state(signature, interface)
        return {each: compiling.forms_of(name, each, interfaces[each], settings) for each in interfaces}

    def _require_one_state(self, signature: str, interface: Interface) -> None:
        written = [resource for resource in interface.writes if not isinstance(resource, str)]
        if written and self._workers > 1:
            what = f"{written[0].kind} {written[0].name!r}" if written[0].name else f"a {written[0].kind}"
            raise Error(
                f"signature '{signature}' writes {what}, and each of the {self._workers} workers would have "
                "its own. Serve it with --workers 1, or keep the state in a store"
            )

    async def _open_connections(self, scope: KernelScope) -> None:
        summary, seconds = "its connections can't be opened", self.settings.timeout
        try:
            async with asyncio.timeout(seconds):
                await self._in_place(scope.open)
        except TimeoutError:
            raise CodeFailure(summary, f"its connections did not open in {seconds:g} s", True) from None
        except Error as error:
            raise CodeFailure(summary, str(error), True) from error.__cause__

    def _in_place(self, work: Callable[[], Awaitable[None]]) -> Awaitable[None]:
        """On the loops where the version's kernels run."""
        return work() if self.facilities.guest is None else self.facilities.guest.run(work)


def _bind_kernels(functions: Functions, scope: KernelScope, folder: Path, allows_code: bool) -> None:
    """In the graphs themselves, so that an ensemble which calls this version gets this version's kernels."""
    graphs = {graph: None for function in functions.values() for graph in Interface(function).graphs}
    try:
        scope.bind(python_ops(graphs))
    except UnsupportedError as error:
        if not allows_code and (folder / CODE_FILE).is_file():
            raise UnsupportedError(f"{error}. Its own {CODE_FILE} needs --allow-code") from None
        raise


def _as_configured(functions: Functions, config: Config) -> Functions:
    """A config describes one signature."""
    name = config.signature or default_signature(functions)
    if config.signature:
        functions = {config.signature: functions[config.signature]}
    return {
        each: reshaped(functions[each], config) if each == name else functions[each] for each in functions
    }


def _calls_kernels(functions: Functions) -> bool:
    return any(Interface(function).kernels for function in functions.values())


def public_text(text: str, origin: object) -> str:
    """A message about a model's files, without the folders that they are in."""
    if isinstance(origin, Path):
        for folder in sorted(
            {str(origin.parent), str(origin.resolve().parent)} - {"/"}, key=len, reverse=True
        ):
            text = text.replace(f"{folder}/", "")
    return without_source_folders(text)


@contextmanager
def _in_users_code() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise CodeFailure("its Python code can't be imported", str(error), False) from error.__cause__
