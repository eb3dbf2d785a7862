"""AnnData: one example for each observation, with dense rows and categoricals as labels."""

import numpy as np

from h5_tfds.examples.conventions.plain import Convention, Found, single
from h5_tfds.examples.values import Derived, Sparse, Values, Variable
from h5_tfds.hdf5.tree import Broken, Dataset, Group, Node
from h5_tfds.hdf5.types import Element

_DIMS = {"X": ("obs", "var"), "layers": ("obs", "var"), "raw/X": ("obs",)}
_DIMS |= {part: (part[:3],) for part in ("obs", "obsm", "obsp", "var", "varm", "varp")}
_CATEGORIES = ("categorical", "categories")


class AnnData(Convention):
    name = "AnnData"
    numbers_its_groups = True

    @staticmethod
    def declared(top: Group, attributes: set[str]) -> bool:
        if "encoding-type" in attributes:
            return top.text("encoding-type") == "anndata"
        frames = (top.child(name) for name in ("obs", "var"))  # Early files marked only these.
        return all(isinstance(f, Group) and f.text("encoding-type") == "dataframe" for f in frames)

    def shown_as(self, name: str) -> str | None:
        return None if name == "__categories" else name

    def is_bookkeeping(self, attribute: str) -> bool:
        return attribute in ("encoding-type", "encoding-version", "column-order", "categories")

    def example_axis(self, variables: list[Variable]) -> int | str:
        return "obs" if any(v.dims and "obs" in v.dims for v in variables) else 0

    def variables(self, node: Node) -> Found | None:
        parts = node.path[1:].split("/")
        dims = _DIMS.get(parts[0]) or _DIMS.get("/".join(parts[:2]), ())
        within = node.parent.text("encoding-type") if node.parent else ""
        if within in ("csr_matrix", "csc_matrix") or (within, node.name) == _CATEGORIES:
            dims = ()
        found = self._decoded(node, "obs" in dims) if self.decode else None
        found = found or super().variables(node)
        for variable in (found or {}).values():
            if isinstance(variable, Variable):
                variable.dims = dims[: len(variable.values.shape)]
                # A dense row of a neighbour graph is as long as the whole dataset.
                variable.only_if_named = parts[0] == "obsp"
        return found

    def _decoded(self, node: Node, per_example: bool) -> Found | None:
        kind = node.text("encoding-type")
        values: Values | Broken
        if kind == "csc_matrix":
            why = "a CSC matrix, whose rows cannot be read one by one; save it with `.tocsr()`"
            values = Broken(node.path, why, fatal=per_example and "/obsp/" not in node.path)
        elif kind == "awkward-array":
            values = Broken(node.path, "an Awkward array")
        elif kind == "csr_matrix" and isinstance(node, Group):
            values = self._sparse(node)
        elif kind == "categorical" and isinstance(node, Group):
            values = self._categorical(node.child("codes"), node.child("categories"), node)
        elif isinstance(node, Dataset) and node.text("categories"):
            values = self._categorical(node, self.top.find(node.text("categories")), node)
        else:
            return None
        return {(): values if isinstance(values, Broken) else Variable(node.path, values)}

    def _stored(self, node: Node | Broken | None) -> Values | None:
        if isinstance(node, Group):  # Nullable strings.
            node = node.child("values")
        variable = single(super().variables(node)) if isinstance(node, Dataset) else None
        return variable.values if variable else None

    def _sparse(self, node: Group) -> Values | Broken:
        data, indices, pointers = (
            self._stored(node.child(n)) for n in ("data", "indices", "indptr")
        )
        shape = node.attribute("shape")
        if data and indices and pointers and shape is not None and shape.shape == (2,):
            rows, columns = map(int, shape)
            if pointers.shape == (rows + 1,) and data.shape == indices.shape:
                where = f"{node.source.name}: {node.path}"
                return Sparse(data, indices, pointers, where, data.element, (rows, columns))
        return Broken(node.path, "a sparse matrix whose parts are missing or do not fit", True)

    def _categorical(
        self, codes_node: Node | Broken | None, names_node: Node | Broken | None, node: Node
    ) -> Values | Broken:
        codes, categories = self._stored(codes_node), self._stored(names_node)
        if not (codes and categories):
            return Broken(node.path, "a categorical whose parts are missing", fatal=True)
        names = categories.load().tolist()
        texts = (n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in names)
        enum = tuple((text, code) for code, text in enumerate(texts))
        element = Element(codes.element.dtype, enum=enum, by_name=True)
        return Derived((codes,), np.asarray, element, codes.shape)
