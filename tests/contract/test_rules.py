import pytest

CASES = {
    "imports": """
        import vllm._C, vllm.engine
        import vllm.moved  # !vllm.moved
        from vllm import Later, Params, engine
        from vllm import Nothing  # !vllm.Nothing
        from vllm import Mode  # !vllm.Mode
        from vllm.inputs import Prompt, starred
        from vllm.inputs import Hint  # !inputs.Hint
        from vllm.inputs import (
            Gone,  # !inputs.Gone
        )
        from vllm_other import anything
        def lazy():
            from vllm.engine import Old  # type: ignore  # !engine.Old
            vllm.moved.thing()
            vllm.engine.absent  # !engine.absent
            importlib.import_module("vllm.away")  # !vllm.away
    """,
    "references": """
        HOME = "vllm.engine"
        find("vllm.engine:Engine.sleep"), find("vllm:Params"), find(f"{unknown}:Gone")
        find("vllm.engine:Engine.drain")  # !Engine.drain
        find(f"{HOME}:Old")  # !engine.Old
        find("vllm.moved:Engine", f"{HOME}:Engine")  # !vllm.moved; another candidate
        BOTH = ("vllm.moved:Engine", "vllm.away:Engine")  # !vllm.moved !vllm.away
    """,
    "engine_objects": """
        from vllm.engine import Engine, current
        class Server:
            def __init__(self):
                self.engine = None
            def start(self):
                self.engine = Engine.create()
            async def run(self):
                await self.engine.sleep(1)
                await self.engine.drain()  # !Engine.drain
                await self.engine.wake_up()  # !Engine.wake_up
                self.engine.tasks()  # !Engine.tasks
                print("é", self.engine.config.host)  # !Config.host
                print("é", current().config.model, current().gone)  # !Engine.gone
                getattr(self.engine, "by_name")  # !Engine.by_name
                getattr(self.engine, "optional", None)
                async for output in self.engine.generate():
                    output.text, output.ids, output.logprobs  # !Output.logprobs
                self.its_own_mistake()
    """,
    "holder": """
        from vllm.engine import Engine
        def get() -> Engine: ...
    """,
    "through_another_module": """
        from .holder import get
        get().far_away()  # !Engine.far_away
    """,
    "rebinding": """
        from vllm.engine import current
        def run(thing):
            thing.first
            thing = current()
            thing.second  # !Engine.second
            thing = object()
            thing.third
    """,
    "untyped_factory": """
        from vllm.config import Config
        config = Config.from_args({})
        config.model, config.host  # !Config.host
        Config.from_args({}).dtype  # !Config.dtype
    """,
    "alternative_imports": """
        try:
            from vllm.layers import repack
        except ImportError:
            repack = None
        repack(1)  # !layers.repack(bits)
        def run(on_vllm):
            if on_vllm:
                from vllm.layers import Layer
                Layer()  # !layers.Layer(size)
            else:
                from sglang import Layer
                Layer()
    """,
    "members_from_elsewhere": """
        from vllm.config import Mode
        from vllm.layers import Foreign, Layer, Quant
        def run(layer: Layer, foreign: Foreign, quant: Quant):
            layer.named_parameters(), layer.cache, foreign.anything, quant.block, Mode.FULL.value
            layer.bias  # !Layer.bias
            layer.size()  # !Layer.size
            Mode.PIECEWISE  # !Mode.PIECEWISE
            quant.apply(1, scale=2)
    """,
    "settings": """
        from vllm.config import Config
        def run(config: Config):
            config.port = 1
            config.master_port = 1  # !Config.master_port
            config.our_note = 1
            return config.our_note
    """,
    "arguments": """
        from vllm.engine import Engine
        from vllm.layers import repack
        async def run(engine: Engine, more):
            repack(1, bits=2, fast=True), repack(*more), repack(**more), Engine.reset(engine)
            repack(1)  # !layers.repack(bits)
            repack(1, 2, 3)  # !layers.repack
            repack(1, 2, bits=2)  # !layers.repack(bits)
            repack(
                perm=1,  # !layers.repack(perm)
                **more,
            )
            await engine.sleep(mode=1)  # !Engine.sleep(mode) !Engine.sleep(level)
            await engine.reset()  # !Engine.reset
            engine.sleep(1)  # !Engine.sleep
    """,
    "dictionaries": """
        from vllm.layers import repack
        def built():
            options = {"fast": True}
            options["slow"] = True  # !layers.repack(slow)
            repack(1, **options)  # !layers.repack(bits)
        def filtered():
            options = dict(slow=True)
            options.pop("slow")
            repack(1, **options)
    """,
    "constructors": """
        from vllm import Params
        from vllm.config import Config
        from vllm.layers import Layer
        Config("m", port=1), Params(max_tokens=1), Layer(1)
        Config(port=1)  # !config.Config(model)
        Config("m", derived=1)  # !config.Config(derived)
        Params(best_of=1)  # !config.Params(best_of)
        class Ours(Layer):
            def __init__(self, other):
                super().__init__()  # !layers.Layer(size)
                super().removed()  # !Layer.removed
        Ours(other=1)
    """,
    "overrides": """
        from vllm.engine import Client
        from vllm.layers import FusedMoE, Layer
        class Fits(Layer):
            def load(self, weight, more=None, **rest): ...
        class Narrow(Layer):
            def load(self, weight): ...  # !Layer.load(name)
            def unused(self): ...  # !Layer.unused(extra); vllm makes no such call
            def size(self): ...  # !Layer.size
            @override
            def dropped(self): ...  # !Layer.dropped
        class Demanding(Layer):
            def load(self, weight, name, shard): ...  # !Layer.load(shard)
        class Renamed(Layer):
            def load(self, tensor, name=None): ...  # !Layer.load(weight)
        class Partial(Client):  # !Client.wake_up
            def sleep(self, level): ...  # !Client.sleep
        class OfFunction(FusedMoE): ...  # !layers.FusedMoE
    """,
    "patches": """
        from unittest.mock import patch
        from vllm import layers
        from vllm.engine import Engine
        def narrow(self, weight):
            return self.vanished  # !Layer.vanished
        def fits(self): ...
        def hijack(cls, name, function):
            setattr(cls, name, function)
        Engine.reset = fits
        layers.Layer.load = narrow  # !Layer.load(name)
        Engine.renamed = fits  # !Engine.renamed
        layers.FusedMoE.weight_loader = fits  # !FusedMoE.weight_loader
        layers.FusedMoE.forward  # !FusedMoE.forward
        isinstance(None, layers.FusedMoE)  # !layers.FusedMoE
        hijack(Engine, "_load", fits)  # !Engine._load
        patch("vllm.engine.Engine.reset", fits)
        patch("vllm.engine.Engine.stop", fits)  # !Engine.stop
        TARGETS = [("vllm.layers.Old.load", fits)]  # !layers.Old
        getLogger("vllm.not.a.module")
        Engine.added = fits
        Engine.create().added()
    """,
    "wrapping_does_not_restore": """
        from vllm.engine import Engine
        original = Engine.wrapped  # !Engine.wrapped
        Engine.wrapped = lambda self: original(self)
    """,
    "read_before_it_is_set": """
        from vllm import layers
        from vllm.engine import Engine, Output
        def apply(engine: Engine, layer: layers.Layer):
            layers.FusedMoE.loader = wrap(layers.FusedMoE.loader)  # !FusedMoE.loader
            layers.unpack = wrap(
                function=layers.unpack,  # !layers.unpack
            )
            setattr(Engine, "step", wrap(getattr(Engine, "step")))  # !Engine.step
            engine.steps += 1  # !Engine.steps
            layer.hook = wrap(layer.hook)  # !Layer.hook
            @wraps(Engine.pause)  # !Engine.pause
            def pause(self): ...
            Engine.pause = pause
        class Ours(Output):
            def trim(self):
                self.tokens = self.tokens[:1]  # !Output.tokens
    """,
    "set_before_it_is_read": """
        from vllm.engine import Engine, Output
        def count(engine: Engine):
            if not hasattr(engine, "calls"):
                engine.calls = 0
            engine.calls += 1
            Engine.again = lambda: Engine.again
        class Ours(Output):
            def reopen(self):
                if hasattr(self, "file") and self.file:
                    self.file.close()
                self.file = open("out")
    """,
    "a_base_under_another_name": """
        from vllm.pools.base import Pool
        def run(pool: Pool):
            pool.aliased, pool.exported, pool.assigned
            pool.unrelated  # !Pool.unrelated
    """,
    "workers": """
        from vllm.engine import Engine
        class OurWorkerExtension:
            def update(self):
                self.config.model, self.update
                self.config.dtype  # !Config.dtype
                self.remove_lora(1)  # !Worker.remove_lora
        class ClashingWorkerExtension:
            def add_lora(self): ...  # !Worker.add_lora
        async def send(method, handle):
            await handle.collective_rpc.remote(method)
        async def run(engine: Engine):
            await engine.collective_rpc("update")
            await engine.collective_rpc("add_lora", args=(1,))
            await send("start_update", None)  # !Worker.start_update
    """,
    "another_engine": """
        from . import holder
        def run(llm):
            llm.collective_rpc("its_own_method")
    """,
}


@pytest.fixture(scope="module")
def results(compare):
    return compare(CASES)


@pytest.mark.parametrize("case", CASES)
def test_finds_what_the_comments_say_and_nothing_else(results, case):
    found, expected = results[case]
    assert found == expected
