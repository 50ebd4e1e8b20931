"""A Griffe extension that supplies what static analysis of the source misses."""

import griffe


class DocstringExtension(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:  # Griffe renders a doctest as code only under the plural heading.
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")

    def on_class_instance(self, *, cls, **_):
        if cls.module.path == "lyapjax.surrogates.networks":  # Flax modules are dataclasses.
            call = griffe.ExprCall(
                griffe.ExprName("dataclasses.dataclass"), [griffe.ExprKeyword("kw_only", "True")]
            )
            cls.decorators.append(griffe.Decorator(call, lineno=None, endlineno=None))
