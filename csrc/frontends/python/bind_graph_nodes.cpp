#include <pybind11/operators.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "../../graph/node.h"
#include "bind_graph.h"

namespace cudagraph_ext::detail {
namespace {

namespace py = pybind11;
using namespace py::literals;

[[noreturn]] void refuse_value(const std::string& filter, const char* expected, py::handle value) {
  throw py::type_error("the filter '" + filter + "' must be " + expected + "; found " +
                       Py_TYPE(value.ptr())->tp_name);
}

py::object as_tuple(const std::optional<std::array<uint32_t, 3>>& size) {
  return size ? py::object(py::make_tuple((*size)[0], (*size)[1], (*size)[2])) : py::none();
}

/// Pickles hold this, so its form is fixed.
py::tuple saved_state(const KernelNodeAttribute& value) {
  const auto words = AttributeCodec::words(value);
  return py::make_tuple(static_cast<int>(value.attribute()), words[0], words[1], words[2]);
}

void bind_attribute(py::module_& module) {
  using Attribute = KernelNodeAttribute;
  py::class_<Attribute> type(module, "KernelNodeAttribute", py::is_final(),
                             "A launch attribute of a kernel node, with its value. Immutable.");
  type.def_static("priority", &Attribute::priority, "n"_a,
                  "A priority within `priority_range()`. Lower numbers run first.")
      .def_static("cluster_dimension", &Attribute::cluster_dimension, "x"_a, "y"_a = 1, "z"_a = 1,
                  "The size of a thread block cluster, in blocks. It must divide the grid.")
      .def_static(
          "cluster_scheduling_policy",
          [](py::handle policy) {
            return Attribute::cluster_scheduling_policy(
                to_enum<ClusterSchedulingPolicy>("ClusterSchedulingPolicy", policy));
          },
          "policy"_a, "How a cluster's blocks are placed: a `ClusterSchedulingPolicy` or its name.")
      .def_static("cooperative", &Attribute::cooperative, "enabled"_a,
                  "Whether all of the kernel's blocks are resident at once.")
      .def_property_readonly(
          "attribute",
          [](const Attribute& self) { return from_enum("AttributeKind", self.attribute()); },
          "Which attribute this is.")
      .def_property_readonly("int_value", &Attribute::int_value,
                             "The priority, the policy's number, or the cooperative flag.")
      .def_property_readonly("x", &Attribute::x, "The cluster's width, or 0.")
      .def_property_readonly("y", &Attribute::y, "The cluster's height, or 0.")
      .def_property_readonly("z", &Attribute::z, "The cluster's depth, or 0.")
      .def_property_readonly("cooperative_enabled", &Attribute::cooperative_enabled,
                             "Whether this asks for a cooperative launch.")
      .def_property_readonly(
          "cluster_scheduling_policy_preference",
          [](const Attribute& self) {
            return from_enum("ClusterSchedulingPolicy",
                             self.cluster_scheduling_policy_preference());
          },
          "The policy; `DEFAULT` for other attributes.")
      .def(py::self == py::self)
      .def("__hash__", [](const Attribute& self) { return py::hash(saved_state(self)); })
      .def("__repr__", [](const Attribute& self) { return "KernelNodeAttribute." + self.str(); })
      .def(py::pickle(&saved_state,
                      [](const py::tuple& state) {
                        const auto [kind, x, y, z] = state.cast<std::array<int32_t, 4>>();
                        return AttributeCodec::decode(kind, {x, y, z});
                      }))
      // pybind11 alone supports only the pickle protocols from 2 on.
      .def("__reduce__", [](const Attribute& self) {
        return py::make_tuple(py::module_::import("copyreg").attr("__newobj__"),
                              py::make_tuple(py::type::of<Attribute>()), saved_state(self));
      });
  publish(type);
}

void bind_node(py::class_<Node>& type) {
  type.def_property_readonly("index", &Node::index, "Its place in the order of capture.")
      .def_property_readonly("kind", &Node::kind, "'kernel', 'memcpy', 'memset', ...")
      .def_property_readonly("op", &Node::op, "Its operator, such as 'aten::linear', or ''.")
      .def_property_readonly("module", &Node::module,
                             "Its module's name, or ''. A backward node has its forward's.")
      .def_property_readonly("region", &Node::region, "Its regions, joined with dots, or ''.")
      .def_property_readonly("dependencies", &Node::dependencies,
                             "The indices of the nodes that it waits for.")
      .def_property_readonly("fused_with", &Node::fused_with,
                             "The indices of the other nodes that run in one kernel with it.")
      .def_property_readonly("kernel", &Node::kernel, "A kernel's demangled name, or None.")
      .def_property_readonly(
          "grid", [](const Node& self) { return as_tuple(self.grid()); },
          "A kernel's grid in blocks, or None.")
      .def_property_readonly(
          "block", [](const Node& self) { return as_tuple(self.block()); },
          "A kernel's block in threads, or None.")
      .def_property_readonly("shared_memory", &Node::shared_memory,
                             "A kernel's dynamic shared memory in bytes per block, or None.")
      .def_property(
          "enabled", &Node::enabled,
          [](const Node& self, bool enabled) { self.set_enabled(enabled); },
          "Whether replays run it. Assigning is `set_enabled`.")
      .def("set_enabled", &Node::set_enabled, "enabled"_a, py::kw_only(), "force"_a = false,
           "Switch it on or off, as `NodeSelection.set_enabled` does.")
      .def("state", &Node::state, "Its state in the executable, read from the driver.")
      .def(
          "attribute",
          [](const Node& self, py::handle kind) {
            return self.attribute(to_enum<AttributeKind>("AttributeKind", kind));
          },
          "kind"_a, "A kernel's attribute of this `AttributeKind`, read from the driver.")
      .def("set_attribute", &Node::set_attribute, "value"_a, WithoutGil(),
           "Set a kernel's attribute, from the next replay.")
      .def(py::self == py::self)
      .def("__hash__",
           [](const Node& self) {
             return std::hash<const void*>()(self.graph().get()) + self.index();
           })
      .def("__str__", &Node::str)
      .def("__repr__", [](const Node& self) { return "<" + self.str() + ">"; });
  publish(type);
}

void bind_state(py::class_<ExecNodeState>& type) {
  type.def(py::init<bool, uint64_t, size_t, std::optional<Node>>(), "enabled"_a, "flags"_a,
           py::kw_only(), "index"_a = 0, "node"_a = py::none())
      .def_property_readonly("index", &ExecNodeState::index,
                             "Its place in the list that was queried.")
      .def_property_readonly(
          "node", [](const ExecNodeState& self) { return self.node(); }, "The node, or None.")
      .def_property_readonly("has_node", &ExecNodeState::has_node, "Whether there is a node.")
      .def_property_readonly("node_text", &ExecNodeState::node_text, "The node in words, or ''.")
      .def_property_readonly("enabled", &ExecNodeState::enabled, "Whether replays run the node.")
      .def_property_readonly("flags", &ExecNodeState::flags,
                             "The executable's instantiation flags.")
      .def(py::self == py::self)
      .def("__hash__",
           [](const ExecNodeState& self) { return std::hash<std::string>()(self.str()); })
      .def("__str__", &ExecNodeState::str)
      .def("__repr__",
           [](const ExecNodeState& self) { return "<ExecNodeState " + self.str() + ">"; });
  publish(type);
}

void bind_selection(py::module_& module) {
  py::class_<NodeSelection> type(
      module, "NodeSelection", py::is_final(),
      "The sequence of nodes that `Graph.nodes` chose.\n\n"
      "A change applies to all of them or to none. It is kept as a rule, and so survives\n"
      "`optimize()`, `clone()` and a new capture.");
  type.def("__len__", &NodeSelection::size)
      .def("__getitem__",
           [](const NodeSelection& self, py::ssize_t position) {
             return self[position < 0 ? position + self.size() : position];
           })
      .def("__getitem__",
           [](const NodeSelection& self, const py::slice& part) -> py::object {
             return py::cast(self.to_vector())[part];
           })
      .def("__iter__",
           [](const NodeSelection& self) { return py::iter(py::cast(self.to_vector())); })
      .def("set_enabled", &NodeSelection::set_enabled, "enabled"_a, py::kw_only(),
           "force"_a = false,
           "Switch these nodes on or off for later replays, with no instantiation.\n\n"
           "Unless `force`, raises `GraphError` if an enabled node would read memory that is\n"
           "now never written.")
      .def("with_dependents", &NodeSelection::with_dependents,
           "This selection and every node that needs its results.")
      .def("states", &NodeSelection::states, "Each node's state, read from the driver.")
      .def("set_attribute", &NodeSelection::set_attribute, "value"_a, py::kw_only(),
           "skip_unsupported"_a = false, WithoutGil(),
           "Set an attribute on the kernel nodes, from the next replay; return on how many.\n\n"
           "A kernel that cannot take it raises `GraphError`, unless `skip_unsupported`.")
      .def("__repr__", [](const NodeSelection& self) {
        return "<NodeSelection of " + std::to_string(self.size()) + ": " + self.str() + ">";
      });
  const py::object sequence = py::module_::import("collections.abc").attr("Sequence");
  for (const char* mixin : {"__contains__", "__reversed__", "index", "count"}) {
    type.attr(mixin) = sequence.attr(mixin);
  }
  sequence.attr("register")(type);
  publish(type);
}

}  // namespace

NodeFilter to_filter(py::handle filters) {
  if (!py::isinstance(filters, py::module_::import("collections.abc").attr("Mapping"))) {
    throw py::type_error(
        std::string("filters must be a dict such as {'module': 'encoder.*'}; found ") +
        Py_TYPE(filters.ptr())->tp_name);
  }
  NodeFilter filter;
  for (const py::handle key : filters) {
    const std::string name = py::str(key);
    const py::object value = filters[key];
    const auto* text =
        std::ranges::find_if(kTextFilters, [&](const auto& it) { return name == it.first; });
    if (name != "index" && text == kTextFilters.end()) {
      throw py::type_error("there is no filter " + std::string(py::repr(key)) +
                           "; the filters are kind, op, module, region, kernel and index");
    }
    if (value.is_none()) continue;
    if (name == "index") {
      if (PyIndex_Check(value.ptr()) == 0) refuse_value(name, "an int", value);
      filter.index = PyNumber_AsSsize_t(value.ptr(), nullptr);
      if (PyErr_Occurred() != nullptr) throw py::error_already_set();
    } else {
      if (!py::isinstance<py::str>(value)) refuse_value(name, "a str", value);
      filter.*text->second = std::string(py::str(value));
    }
  }
  return filter;
}

void bind_nodes(py::module_& module) {
  bind_attribute(module);
  // Each names the other, so both are declared first.
  py::class_<Node> node(module, "Node", py::is_final(),
                        "A node of a graph. After a new capture it is the node with its index.");
  py::class_<ExecNodeState> state(module, "ExecNodeState", py::is_final(),
                                  "A node's state in the executable at one moment. Immutable.");
  bind_node(node);
  bind_state(state);
  bind_selection(module);
}

}  // namespace cudagraph_ext::detail
