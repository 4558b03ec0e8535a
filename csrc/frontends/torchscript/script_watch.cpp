#include "script_watch.h"

#include <ATen/core/class_type.h>
#include <torch/csrc/jit/api/module.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <string_view>
#include <vector>

#include "../../trace/outside.h"
#include "script_code.h"
#include "script_value.h"

namespace cudagraph_ext::detail {
namespace {

/// A value as it was. Containers and objects count by their contents, so that replacing one by an
/// equal one is no change.
struct Snapshot {
  /// Those from Object on have items.
  enum class Kind : uint8_t { Plain, Identity, Ignored, Object, Tuple, List, Dict };

  Kind kind = Kind::Plain;
  c10::IValue plain;
  const void* address = nullptr;  ///< An Identity's; `weak` keeps it from being used again.
  c10::ClassTypePtr type;         ///< An Object's, unless its owner's class settles that.
  std::vector<Snapshot> items;    ///< A dict's are its keys and values in turn.
  c10::WeakIValue weak;
  std::string path;
};

bool is_plain_value(const c10::IValue& value) {
  return !value.isPtrType() || value.isString() || value.isComplexDouble() || value.isEnum();
}

const void* address_of(const c10::IValue& value) {
  return value.isTensor() ? value.unsafeToTensorImpl() : value.internalToPointer();
}

/// Of an object, a tuple or a list.
c10::ArrayRef<c10::IValue> items_of(const c10::IValue& value) {
  if (value.isObject()) return value.toObjectRef().slots();
  return value.isTuple() ? value.toTupleRef().elements().asArrayRef() : value.toListRef();
}

bool same_plain(const c10::IValue& before, const c10::IValue& now) {
  if (before.isBool()) return now.isBool() && before.toBool() == now.toBool();
  if (before.isNone()) return now.isNone();
  if (before.isTensor()) return now.isTensor() && !now.toTensor().defined();
  if (before.isDouble()) {
    return now.isDouble() &&
           std::bit_cast<int64_t>(before.toDouble()) == std::bit_cast<int64_t>(now.toDouble());
  }
  return !now.isTensor() && before == now;
}

const Snapshot* first_change(const Snapshot& before, const c10::IValue& now);

const Snapshot* first_change_among(const Snapshot& before, c10::ArrayRef<c10::IValue> now) {
  if (before.items.size() != now.size()) return &before;
  for (size_t i = 0; i < now.size(); ++i) {
    if (const auto* change = first_change(before.items[i], now[i])) return change;
  }
  return nullptr;
}

const Snapshot* first_change_in(const Snapshot& before, const c10::ivalue::Object& now) {
  if (before.type && now.type() != before.type) return &before;
  return first_change_among(before, now.slots());
}

const Snapshot* first_change(const Snapshot& before, const c10::IValue& now) {
  switch (before.kind) {
    case Snapshot::Kind::Plain:
      return same_plain(before.plain, now) ? nullptr : &before;
    case Snapshot::Kind::Identity:
      return now.isPtrType() && address_of(now) == before.address ? nullptr : &before;
    case Snapshot::Kind::Ignored:
      return nullptr;
    case Snapshot::Kind::Object:
      return now.isObject() ? first_change_in(before, now.toObjectRef()) : &before;
    case Snapshot::Kind::Tuple:
      return now.isTuple() ? first_change_among(before, items_of(now)) : &before;
    case Snapshot::Kind::List:
      return now.isList() ? first_change_among(before, items_of(now)) : &before;
    case Snapshot::Kind::Dict:
      break;
  }
  if (!now.isGenericDict()) return &before;
  const auto dict = now.toGenericDict();
  if (2 * dict.size() != before.items.size()) return &before;
  const Snapshot* item = before.items.data();
  for (const auto& entry : dict) {
    if (first_change(*item++, entry.key()) != nullptr) return &before;
    if (const auto* change = first_change(*item++, entry.value())) return change;
  }
  return nullptr;
}

/// The bytes of the values in an object, and in the objects, tuples and lists below it. While they
/// stay the same so does its snapshot, which keeps every other address from being used again.
///
/// A walk of the snapshot waits for memory at each step; here every address is known beforehand.
class Image {
 public:
  Image(const Snapshot& root, const c10::ivalue::Object& object) : type_(root.type.get()) {
    blocks_.push_back({.items = object.slots()});
    add_items(root, object.slots());
  }

  /// False says only that the snapshot must be compared.
  [[nodiscard]] bool holds(const c10::ivalue::Object& object) const {
    if (object.type().get() != type_) return false;
    const char* bytes = bytes_.data();
    for (size_t i = 0; i < blocks_.size(); ++i) {
      if (i + kPrefetchDistance < blocks_.size()) {
        const Block& later = blocks_[i + kPrefetchDistance];
        prefetch(later.record, sizeof(c10::ivalue::Object));
        prefetch(later.items.data(), bytes_of(later.items).size());
      }
      const Block& block = blocks_[i];
      const auto now = i == 0 ? c10::ArrayRef(object.slots()) : items_of(*block.holder);
      const std::string_view found = bytes_of(now);
      if (now.data() != block.items.data() || now.size() != block.items.size() ||
          found != std::string_view(bytes, found.size())) {
        return false;
      }
      bytes += found.size();
    }
    return std::ranges::none_of(
        others_, [](const auto& other) { return first_change(*other.first, *other.second); });
  }

 private:
  /// `holder` lies in an earlier block, so it may be read once that has been found unchanged.
  struct Block {
    const c10::IValue* holder = nullptr;
    const void* record = nullptr;  ///< What `holder` points to. Only for `prefetch`.
    c10::ArrayRef<c10::IValue> items;
  };

  static std::string_view bytes_of(c10::ArrayRef<c10::IValue> values) {
    return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(c10::IValue)};
  }

  void add_items(const Snapshot& snapshot, c10::ArrayRef<c10::IValue> items) {
    bytes_ += bytes_of(items);
    for (size_t i = 0; i < items.size(); ++i) {
      const Snapshot& item = snapshot.items[i];
      if (item.kind == Snapshot::Kind::Dict || item.type) {
        others_.emplace_back(&item, &items[i]);
      } else if (item.kind >= Snapshot::Kind::Object) {
        blocks_.push_back({&items[i], address_of(items[i]), items_of(items[i])});
        add_items(item, blocks_.back().items);
      }
    }
  }

  const c10::ClassType* type_;
  std::vector<Block> blocks_;
  std::string bytes_;
  /// Dicts, and objects whose class might be another: their bytes would not tell.
  std::vector<std::pair<const Snapshot*, const c10::IValue*>> others_;
};

class ScriptWatch final : public Watch {
 public:
  ScriptWatch(c10::ArrayRef<c10::ivalue::Object*> objects, ObjectsOf objects_of,
              const torch::jit::Function* method)
      : objects_of_(std::move(objects_of)) {
    for (auto* object : objects) {
      const c10::IValue root(c10::intrusive_ptr<c10::ivalue::Object>::reclaim_copy(object));
      const bool is_self = roots_.empty() && method != nullptr && method->isGraphFunction();
      roots_.push_back(take(root, is_self ? "self" : "an argument", 0));
      if (is_self && !objection_) objection_ = first_side_effect(*method, root);
    }
    if (too_deep_) return;
    for (size_t i = 0; i < roots_.size(); ++i) images_.emplace_back(roots_[i], *objects[i]);
  }

  Match check(Call& call) override {
    const auto objects = objects_of_(call);
    if (objects.size() != roots_.size()) return Match::Differs;
    for (size_t i = 0; i < roots_.size(); ++i) {
      if (!too_deep_ && images_[i].holds(*objects[i])) continue;
      if (const auto* change = first_change_in(roots_[i], *objects[i])) {
        change_.store(change, std::memory_order_relaxed);
        return change->kind == Snapshot::Kind::Identity ? Match::Gone : Match::Differs;
      }
    }
    return Match::Holds;
  }

  Reason difference() override {
    const Snapshot* change = change_.load(std::memory_order_relaxed);
    return {"", change != nullptr ? change->path : "self", "", ""};
  }

  std::vector<at::Tensor> tensors() override {
    std::vector<at::Tensor> alive;
    for (const auto& weak : tensors_) {
      if (auto value = weak.lock(); value.isTensor()) alive.push_back(std::move(value).toTensor());
    }
    return alive;
  }

  std::optional<Reason> objection() override { return objection_; }

  bool expired() override {
    return std::ranges::any_of(tensors_, [](const auto& weak) { return weak.use_count() == 0; });
  }

 private:
  Snapshot take(const c10::IValue& value, const std::string& path, int depth) {
    Snapshot snapshot;
    snapshot.path = path;
    if (depth > kScriptDepthLimit) {
      too_deep_ = true;
      objection_ = because(
          c10::str("uses state that contains itself or nests deeper than ", kScriptDepthLimit),
          "Hold that state in a flat list or dict.");
    }
    if (too_deep_) {
      snapshot.kind = Snapshot::Kind::Ignored;
    } else if (is_plain_value(value)) {
      snapshot.plain = value;
    } else if (value.isObject()) {
      take_object(snapshot, value.toObjectRef(), depth);
    } else if (value.isTuple() || value.isList()) {
      snapshot.kind = value.isTuple() ? Snapshot::Kind::Tuple : Snapshot::Kind::List;
      for (const c10::IValue& item : items_of(value)) {
        const auto step = c10::str("[", snapshot.items.size(), "]");
        snapshot.items.push_back(take(item, path + step, depth + 1));
      }
    } else if (value.isGenericDict()) {
      snapshot.kind = Snapshot::Kind::Dict;
      for (const auto& entry : value.toGenericDict()) {
        const auto step = entry.key().isTensor() ? "[...]" : c10::str("[", entry.key(), "]");
        snapshot.items.push_back(take(entry.key(), path, depth + 1));
        snapshot.items.push_back(take(entry.value(), path + step, depth + 1));
      }
    } else {
      snapshot.kind = Snapshot::Kind::Identity;
      snapshot.address = address_of(value);
      snapshot.weak = value;
      if (value.isTensor()) tensors_.push_back(snapshot.weak);
    }
    return snapshot;
  }

  void take_object(Snapshot& snapshot, const c10::ivalue::Object& object, int depth) {
    snapshot.kind = Snapshot::Kind::Object;
    snapshot.type = object.type();
    const bool is_wrapper = snapshot.type->name()->qualifiedName() == kSavedWrapperClass;
    for (size_t i = 0; i < object.slots().size(); ++i) {
      Snapshot& item = snapshot.items.emplace_back();
      if (is_wrapper) {
        item.kind = Snapshot::Kind::Ignored;
        continue;
      }
      item = take(object.getSlot(i), snapshot.path + "." + snapshot.type->getAttributeName(i),
                  depth + 1);
      // Fetching a type takes longer than all the rest of an object's check.
      if (item.type.get() == snapshot.type->getAttribute(i).get()) item.type = nullptr;
    }
  }

  ObjectsOf objects_of_;
  std::vector<Snapshot> roots_;
  std::vector<Image> images_;  ///< One for each root, unless that is too deep.
  std::vector<c10::WeakIValue> tensors_;
  std::optional<Reason> objection_;
  bool too_deep_ = false;
  std::atomic<const Snapshot*> change_ = nullptr;
};

}  // namespace

std::shared_ptr<Watch> watch_script_objects(Call& call, ObjectsOf objects_of,
                                            const torch::jit::Function* method) {
  const auto objects = objects_of(call);
  return std::make_shared<ScriptWatch>(objects, std::move(objects_of), method);
}

std::shared_ptr<Watch> watch_script_module(const torch::jit::Module& module) {
  c10::ivalue::Object* self = module._ivalue().get();
  return std::make_shared<ScriptWatch>(
      self, [module, self](Call&) { return c10::ArrayRef(self); },
      module.type()->findMethod("forward"));
}

}  // namespace cudagraph_ext::detail
