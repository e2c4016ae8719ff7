"""A graph as a Graphviz picture."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lanewise.graph.ir import Node, Region
from lanewise.graph.printer import Printer, titles_of
from lanewise.graph.rewrite.expressions import number_in

if TYPE_CHECKING:
    import graphviz

_FILLS = {"param": "#d9ead3", "switch": "#fff2cc", "while": "#cfe2f3", "fail": "#f4cccc"}


def drawn(region: Region) -> graphviz.Digraph:
    try:
        import graphviz
    except ImportError:
        raise ImportError("drawing needs the extra `draw`: pip install 'lanewise[draw]'") from None

    font = {"fontname": "Helvetica", "fontsize": "10"}
    picture = graphviz.Digraph(
        graph_attr=font, node_attr={**font, "shape": "box", "style": "rounded,filled"}
    )
    names: dict[Node, str] = {}
    printer = Printer(sources=False)

    def box(canvas: Any, name: str, label: str, op: str, args: tuple[Node, ...]) -> None:
        canvas.node(name, graphviz.escape(label), fillcolor=_FILLS.get(op, "white"))
        picture.edges((names[arg], name) for arg in args if number_in(arg) is None)

    def draw(canvas: Any, region: Region, end: str) -> None:
        for node in (*region.params, *region.nodes):
            if number_in(node) is not None:
                continue
            name = names[node] = f"n{len(names)}"
            for number, (title, inner) in enumerate(
                zip(titles_of(node), node.regions, strict=True)
            ):
                with canvas.subgraph(name=f"cluster_{name}_{number}") as cluster:
                    cluster.attr(label=title, style="rounded", color="gray")
                    draw(cluster, inner, f"{name}_{number}")
                picture.edge(f"{name}_{number}", name, style="dashed")
            box(canvas, name, _label(node, printer), node.op, node.args)
        box(canvas, end, "return" if canvas is picture else "yield", "param", region.results)

    draw(picture, region, "end")
    return picture


def _label(node: Node, printer: Printer) -> str:
    numbers = [repr(number) for arg in node.args if (number := number_in(arg)) is not None]
    action = node.params.get("name", node.op) + (f"({', '.join(numbers)})" if numbers else "")
    return f"{action}\n{printer.type(node.type)}" if node.type else action


def as_svg(region: Region) -> str | None:
    """None without Graphviz, so that a notebook shows the text."""
    try:
        return drawn(region).pipe(format="svg", encoding="utf-8")
    except (ImportError, RuntimeError):
        return None
