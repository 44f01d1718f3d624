// A recurrent network in float64, a scalar at a time, on a tape that gives its gradients.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

namespace imitation {

class Tape {
 public:
  using Value = int32_t;
  using Values = std::vector<Value>;

  Tape() { Leaf(0); }
  static constexpr Value kZero = 0;

  Value Leaf(double value) { return Push(value, kZero, 0, kZero, 0); }
  Value Add(Value a, Value b) { return Push(value(a) + value(b), a, 1, b, 1); }
  Value Subtract(Value a, Value b) { return Push(value(a) - value(b), a, 1, b, -1); }
  Value Multiply(Value a, Value b) { return Push(value(a) * value(b), a, value(b), b, value(a)); }
  Value Relu(Value a) { return Push(value(a) < 0 ? 0 : value(a), a, value(a) > 0, kZero, 0); }
  Value Tanh(Value a) {
    const double y = std::tanh(value(a));
    return Push(y, a, 1 - y * y, kZero, 0);
  }
  Value Sigmoid(Value a) {
    const double y = 1 / (1 + std::exp(-value(a)));
    return Push(y, a, y * (1 - y), kZero, 0);
  }

  double value(Value a) const { return nodes_[a].value; }
  double& gradient(Value a) { return nodes_[a].gradient; }

  void Sweep() {
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
      for (int i : {0, 1}) gradient(node->inputs[i]) += node->slopes[i] * node->gradient;
    }
  }

 private:
  struct Node {
    double value, gradient, slopes[2];
    Value inputs[2];
  };
  Value Push(double value, Value a, double slope_a, Value b, double slope_b) {
    nodes_.push_back({value, 0, {slope_a, slope_b}, {a, b}});
    return nodes_.size() - 1;
  }
  std::vector<Node> nodes_;
};

struct Model {
  enum Cell { kRelu, kTanh, kLstm, kGru } cell;
  int64_t inputs, units, outputs, layers, directions;
  bool biases;

  int64_t gates() const { return cell == kLstm ? 4 : cell == kGru ? 3 : 1; }
  // The input's gates, the recurrent ones, and perhaps a projection.
  int64_t parts() const { return 2 * gates() + (outputs != units); }
  int64_t Columns(int64_t index, int64_t part) const {
    if (part >= gates()) return part < 2 * gates() ? outputs : units;
    return index < directions ? inputs : directions * outputs;
  }
  int64_t Rows(int64_t part) const { return part < 2 * gates() ? units : outputs; }
};

// Where a part's matrix and bias begin among the weights. A bias of -1 is absent.
struct Place {
  int64_t matrix, bias;
};
using Places = std::function<Place(int64_t index, int64_t part)>;

// Arrays are dense and row-major. The padding of `y` holds Tape::kZero.
struct Network {
  Tape tape;
  Tape::Values x, weights, h_0, c_0, y, h_n, c_n;

  void Run(const Model& model, const Places& places, const std::vector<int>& lengths,
           int64_t steps) {
    const int64_t rows = lengths.size(), width = model.directions * model.outputs;
    h_n = h_0, c_n = c_0, y = x;
    for (int64_t layer = 0; layer < model.layers; ++layer) {
      const Tape::Values below = y;
      y.assign(rows * steps * width, Tape::kZero);
      for (int64_t direction = 0; direction < model.directions; ++direction) {
        const int64_t index = layer * model.directions + direction;
        for (int64_t row = 0; row < rows; ++row) {
          Tape::Value* h = &h_n[(index * rows + row) * model.outputs];
          for (int64_t done = 0; done < lengths[row]; ++done) {
            const int64_t at = row * steps + (direction ? lengths[row] - 1 - done : done);
            Step(model, places, index, &below[at * model.Columns(index, 0)], h,
                 &c_n[(index * rows + row) * model.units]);
            std::copy_n(h, model.outputs, &y[at * width + direction * model.outputs]);
          }
        }
      }
    }
  }

 private:
  void Step(const Model& model, const Places& places, int64_t index, const Tape::Value* input,
            Tape::Value* h, Tape::Value* c) {
    const auto apply = [&](int64_t part, const Tape::Value* vector) {
      const Place place = places(index, part);
      const int64_t columns = model.Columns(index, part);
      Tape::Values sums;
      for (int64_t row = 0; row < model.Rows(part); ++row) {
        Tape::Value sum = place.bias < 0 ? Tape::kZero : weights[place.bias + row];
        for (int64_t i = 0; i < columns; ++i) {
          sum = tape.Add(sum, tape.Multiply(weights[place.matrix + row * columns + i], vector[i]));
        }
        sums.push_back(sum);
      }
      return sums;
    };
    const int64_t gates = model.gates();
    std::vector<Tape::Values> terms;
    for (int64_t part = 0; part < 2 * gates; ++part) {
      terms.push_back(apply(part, part < gates ? input : h));
    }
    Tape::Values next(model.units);
    for (int64_t u = 0; u < model.units; ++u) {
      const auto sum = [&](int gate) { return tape.Add(terms[gate][u], terms[gates + gate][u]); };
      const auto gate = [&](int gate) { return tape.Sigmoid(sum(gate)); };
      if (model.cell == Model::kLstm) {
        c[u] = tape.Add(tape.Multiply(gate(1), c[u]), tape.Multiply(gate(0), tape.Tanh(sum(2))));
        next[u] = tape.Multiply(gate(3), tape.Tanh(c[u]));
      } else if (model.cell == Model::kGru) {
        const auto fresh = tape.Tanh(tape.Add(terms[2][u], tape.Multiply(gate(0), terms[5][u])));
        next[u] = tape.Add(fresh, tape.Multiply(gate(1), tape.Subtract(h[u], fresh)));
      } else {
        next[u] = model.cell == Model::kTanh ? tape.Tanh(sum(0)) : tape.Relu(sum(0));
      }
    }
    if (model.outputs != model.units) next = apply(2 * gates, next.data());
    std::copy(next.begin(), next.end(), h);
  }
};

}  // namespace imitation
