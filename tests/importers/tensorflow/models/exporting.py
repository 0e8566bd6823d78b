"""How whole models are saved, and compared with what TensorFlow makes of the same files."""

from contextlib import contextmanager

import numpy as np
import tensorflow as tf

import asyncflow as af
from tests.importers.tensorflow.ops.graphs import assert_same

v1, Spec = tf.compat.v1, tf.TensorSpec


def save(folder, function, specs, *state, **options):
    module = tf.Module()
    module.state, module.serve = state, tf.function(function, input_signature=specs)
    tf.saved_model.save(module, folder, module.serve, **options)


@contextmanager
def first_version():
    """A session, with TensorFlow 1's variables and control flow."""
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.variable_scope("", use_resource=False), v1.Session() as session:
            yield session
    finally:
        v1.enable_control_flow_v2()


def save_session(folder, session, inputs, outputs):
    session.run(v1.global_variables_initializer())
    v1.saved_model.simple_save(session, folder, inputs, outputs, v1.tables_initializer())


def answers(folder, calls):
    """As TensorFlow Serving gives them: from a session over the saved graph."""
    with tf.Graph().as_default(), v1.Session() as session:
        signature = v1.saved_model.load(session, ["serve"], folder).signature_def["serving_default"]
        fetches = {name: info.name for name, info in signature.outputs.items()}
        return [
            session.run(fetches, {signature.inputs[k].name: x for k, x in call.items()}) for call in calls
        ]


def eager_answers(folder, calls):
    model = tf.saved_model.load(folder)
    serve = model.signatures["serving_default"]
    return [
        {name: y.numpy() for name, y in serve(**tf.nest.map_structure(tf.constant, call)).items()}
        for call in calls
    ]


def assert_agrees(folder, calls, tolerance=2e-4, oracle=answers):
    """As imported, with native kernels; and after a save, without."""
    module = af.load(folder)
    af.save(f"{folder}.afb", module)
    wanted = oracle(folder, calls)
    for loaded in (module, af.load(f"{folder}.afb", jit=False)):
        for call, outputs in zip(calls, wanted):
            results = loaded["serving_default"](**call)
            assert results.keys() == outputs.keys()
            for name, want in outputs.items():
                assert_same(
                    results[name],
                    np.array(want, object if isinstance(want, bytes) else None),
                    tolerance,
                    name,
                )
    return wanted
