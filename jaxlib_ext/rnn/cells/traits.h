// What the time loop needs to know of a cell.
//
// A cell is a struct with `kTraits` and two functions, Forward and Backward, that work on one
// vector of units through a Step (see the forward and backward files in cpu/rnn and gpu/cuda). A
// cell with a second stage passes a vector from Forward through another product, and has
// SecondForward and SecondBackward too. A plane is one value for each unit.
//
// The headers here include no others, so that a GPU's run-time compiler can take them as they are.
#pragma once

namespace jax_ext {

enum class SecondStage {
  kNone,
  kLastGate,    // The product is with the last gate's rows of W_hh.
  kProjection,  // It is with W_hr.
};

struct CellTraits {
  int gates;
  int saved_planes;  // Besides the previous output, and what is passed to a second stage.
  bool has_memory = false;
  SecondStage second_stage = SecondStage::kNone;
  // Whether the last gate's input and recurrent terms have different gradients. The gradient planes
  // are then the former followed by all the recurrent terms'; otherwise there is one for each gate.
  bool splits_last_gate = false;

  constexpr int stages() const { return second_stage == SecondStage::kNone ? 1 : 2; }
  constexpr int first_stage_gates() const {
    return gates - (second_stage == SecondStage::kLastGate);
  }
};

}  // namespace jax_ext
