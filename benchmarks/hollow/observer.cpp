// Writes to the log which memory each operator of torch takes and allocates. Unlike a dispatch mode, a callback of
// RecordFunction sees nested operators on every thread, and changes nothing about how they run.
#define NDEBUG  // As in torch's build. RecordFunction has more members without it.
#include <ATen/core/TensorBase.h>
#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>

#include "stand_in/state.h"

extern "C" void hollow_note(const char* line);

namespace {
// A tensor with more separate runs of bytes than this counts as one run, from its first byte to its last.
constexpr int64_t MOST_RUNS = 256;
at::CallbackHandle callback = 0;

// Each axis is a stride in bytes and a size. The strides increase.
using Axes = std::vector<std::pair<int64_t, int64_t>>;

void note_runs(const char* verb, const char* memory, size_t start, size_t bytes, c10::ArrayRef<Axes::value_type> axes) {
  if (axes.empty()) hollow::note("%s 0 %zu %zu %s", verb, start, bytes, memory);
  for (int64_t i = 0; !axes.empty() && i < axes[0].second; i++) {
    note_runs(verb, memory, start + i * axes[0].first, bytes, axes.slice(1));
  }
}

void note_tensor(const char* verb, c10::TensorImpl* tensor) {
  // A wrapper or a fake has no memory. What a wrapper holds is seen in the operators that it calls.
  if (!tensor->has_storage() || tensor->has_symbolic_sizes_strides() || tensor->is_python_dispatch()) return;
  auto* base = (char*)tensor->unsafe_storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  auto kind = hollow::kind_of(base);
  if (kind == hollow::PAGEABLE || tensor->numel() == 0) return;
  int64_t item = tensor->itemsize(), bytes = item, runs = 1;
  Axes axes, outer;
  for (int64_t i = 0; i < tensor->dim(); i++) axes.emplace_back(tensor->strides()[i] * item, tensor->sizes()[i]);
  std::sort(axes.begin(), axes.end());
  for (auto [stride, size] : axes) {
    if (stride <= bytes || runs * size > MOST_RUNS) bytes += stride * (size - 1);
    else outer.emplace_back(stride, size), runs *= size;
  }
  size_t start = (size_t)base + tensor->storage_offset() * item;
  note_runs(verb, kind == hollow::DEVICE ? "device" : "pinned", start, bytes, outer);
  // The runs may have gaps.
  for (auto [stride, size] : axes) item *= stride ? size : 1;
  hollow::note("holds 0 %s %zu", verb, (size_t)item);
}

void note_value(const char* verb, const c10::IValue& value) {
  if (value.isTensor()) note_tensor(verb, value.unsafeToTensorImpl());
  if (!value.isList()) return;
  for (const auto& member : value.toListRef()) note_value(verb, member);
}

// The clock counts these operators' FLOPs from their arguments.
bool is_priced(std::string_view name) {
  for (auto ending : {"mm", "mm_", "mm_activation", "_attention_forward", "_attention_backward"}) {
    if (name.starts_with("aten::") && name.ends_with(ending)) return true;
  }
  return false;
}

// A number, or a tensor's bytes for each element and its sizes. Of the edges of sequences, their values.
void note_given(const std::string& name, const c10::IValue& value) {
  std::string line = "given 0 " + name;
  auto add = [&](int64_t number) { line += " " + std::to_string(number); };
  if (value.isInt()) add(value.toInt());
  if (value.isBool()) add(value.toBool());
  if (auto* tensor = value.isTensor() ? value.unsafeToTensorImpl() : nullptr; tensor && tensor->has_storage()) {
    if (tensor->is_python_dispatch() || tensor->has_symbolic_sizes_strides()) return;
    if (name.starts_with("cu") && tensor->itemsize() == 4) {
      for (int64_t i = 0; i < tensor->numel(); i++) add(static_cast<const int32_t*>(tensor->data())[i]);
    } else {
      add(tensor->itemsize());
      for (auto size : tensor->sizes()) add(size);
    }
  }
  hollow_note(line.c_str());
}

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& function) {
  auto schema = function.operator_schema();
  bool is_view = schema && !schema->is_mutable() && schema->hasAnyAliasInfo();
  hollow::note("enter 0 %s %s", is_view ? "view" : "operator", function.name());
  auto inputs = function.inputs();
  for (size_t i = 0; i < inputs.size(); i++) {
    const c10::AliasInfo* alias = schema ? schema->arguments()[i].alias_info() : nullptr;
    note_value(!schema || (alias && alias->isWrite()) ? "writes" : "reads", inputs[i]);
    if (schema && is_priced(function.name())) note_given(schema->arguments()[i].name(), inputs[i]);
  }
  return nullptr;
}

void leave(const at::RecordFunction&, at::ObserverContext*) { hollow::note("leave 0"); }

// The allocator cannot drop a tracker, so this one stays.
bool track_allocations() {
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& entry) {
    if (callback && entry.action_ == decltype(entry.action_)::ALLOC) {
      hollow::note("allocates 0 %zu %zu device", (size_t)entry.addr_, entry.size_);
    }
  });
  return true;
}
}  // namespace

extern "C" void observer_start() {
  [[maybe_unused]] static bool is_tracking = track_allocations();
  auto scope = at::RecordScope::FUNCTION;
  callback = at::addGlobalCallback(at::RecordFunctionCallback(enter, leave).needsInputs(true).scopes({scope}));
}

extern "C" void observer_stop() { at::removeCallback(std::exchange(callback, 0)); }
