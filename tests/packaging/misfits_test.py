"""A type that misses a requirement gets a short error, which names the concept and the requirement."""

import os
import subprocess
import unittest
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[2] / "include"
ENCODES = "std::size_t max_bytes(std::size_t) const; std::size_t encode(gw::Host&, std::span<const float>, std::span<std::byte>, std::uint64_t) const;"
UPDATES = "template <class V> void operator()(const gw::Step&, V& weight, V grad) const;"
TRAINS = "double train_batch(const std::vector<float>&, gw::Batch);"
AS_OPTIMIZER = "gw::DataParallel dp(world, params, gw::Dense{}, misfit);"
AS_MODEL = "gw::DataParallel dp(world, params, gw::Dense{}, gw::Sgd{}); gw::Trainer(misfit, dp).fit(std::vector<float>());"


class Misfits(unittest.TestCase):
    def errors_of(self, members, use):
        source = f"""#include <gradwire/gradwire.hpp>
            namespace gw = gradwire;
            struct Misfit {{ {members} }};
            void use(gw::Threads& world, gw::Parameters<>& params, Misfit& misfit) {{ {use} }}"""
        done = subprocess.run([os.environ["CXX"], "-std=c++20", "-fsyntax-only", "-I", INCLUDE, "-x", "c++", "-"], input=source,
                              capture_output=True, text=True, check=False)
        self.assertNotEqual(done.returncode, 0)
        return done.stderr

    def is_refused(self, members, use, *words):
        errors = self.errors_of(members, use)
        self.assertLess(errors.count("\n"), 50, errors)
        for word in words:
            self.assertIn(word, errors)

    def test_a_formula_that_calls_std_sqrt(self):
        errors = self.errors_of("float lr; static constexpr std::array<const char*, 0> state{};"
                                "template <class V> void operator()(const gw::Step&, V& weight, V grad) const { weight -= std::sqrt(grad); }",
                                AS_OPTIMIZER + "dp.step();")
        self.assertIn("gw::sqrt", errors[:errors.index("note: candidate")])

    def test_a_codec_that_cannot_decode(self):
        self.is_refused(ENCODES, "gw::GradientSync sync(world, params, misfit);", "Codec<", "codec.decode_add(")

    def test_an_optimizer_without_a_rate(self):
        self.is_refused(UPDATES, AS_OPTIMIZER, "Optimizer", "optimizer.lr")

    def test_an_optimizer_that_does_not_name_its_state(self):
        self.is_refused("float lr;" + UPDATES, AS_OPTIMIZER, "Optimizer", "NamesItsState")

    def test_an_optimizer_whose_formula_lacks_a_state(self):
        self.is_refused('float lr; static constexpr std::array state{"momentum"};' + UPDATES, AS_OPTIMIZER, "TakesStepWeightGradAndEachState")

    def test_an_optimizer_with_too_many_states(self):
        self.is_refused('float lr; static constexpr std::array state{"a", "b", "c", "d", "e", "f", "g", "h", "i"};'
                        "template <class V, class... S> void operator()(const gw::Step&, V&, V, S&...) const {}", AS_OPTIMIZER, "at most 8 states")

    def test_a_transport_that_cannot_transfer(self):
        self.is_refused("int rank(); int size();", "gw::Ring ring{misfit};", "Transport", "transport.transfer(")

    def test_a_model_that_cannot_train_or_evaluate(self):
        self.is_refused("", AS_MODEL, "Model<", "HasTrainBatch")
        self.is_refused(TRAINS, AS_MODEL, "Model<", "HasEvaluateBatch")


if __name__ == "__main__":
    unittest.main()
