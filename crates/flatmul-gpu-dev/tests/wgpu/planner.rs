//! The planner's picks for adapters that are only described.

use std::collections::HashSet;

use flatmul_core::backend::Backend;
use flatmul_core::options::PRECISIONS;
use flatmul_core::packing::{Magnitudes, Part};
use flatmul_core::planner::Choice;
use flatmul_core::problem::{Attention, Matmul, Problem};
use flatmul_core::{DType, Encoding, Format, Packing};
use flatmul_harness::time::as_planned;
use flatmul_wgpu::{Class, Hardware, Matrices, described};

use crate::Outcome;

pub fn usual() -> Encoding {
    Encoding::new(Format::affine(4, 64).unwrap(), DType::BF16)
}

/// What an H100 offers through Vulkan.
pub fn nvidia() -> Hardware {
    let matrices = Some(Matrices { side: 16, width: 32, vectors: true });
    Hardware { class: Class::Discrete, matrices, shared_bytes: 48 << 10, ..Hardware::apple() }
}

pub fn product(backend: &dyn Backend, encoding: Encoding, [m, n, k]: [usize; 3]) -> Matmul {
    let segments = backend.segments(encoding, n, k);
    let packing = Packing { encoding, rows: n, columns: k, magnitudes: Magnitudes::TYPICAL, segments };
    Matmul::plain(Part::whole(packing), m, DType::BF16)
}

/// The shapes are those at which MLX picked a slower kernel for 32 rows than for 33.
pub fn costs_on_an_apple_gpu_have_no_inversion_and_no_cliff() -> Outcome {
    let (backend, mut picked) = (described(Hardware::apple()), HashSet::new());
    for (n, k) in
        (6656..=8224usize).step_by(32).flat_map(|n| [(n, 6656), (n, 4096), (n, n.next_multiple_of(64))])
    {
        let mut last = None;
        for m in 1..=128 {
            let problem = product(&*backend, usual(), [m, n, k]);
            let kernel = Choice::cheapest(backend.matmul_kernels(), as_planned(problem))?.kernel();
            let micros = kernel.cost(&problem)?.micros;
            picked.insert(kernel.name());
            if let Some(before) = last.replace(micros) {
                let growth = m.next_multiple_of(8) as f64 / (m - 1).next_multiple_of(8) as f64;
                let flat = (before..=before * (growth + 0.1)).contains(&micros);
                assert!(
                    flat,
                    "{problem} takes {micros:.1} us under {}, and one row fewer {before:.1}",
                    kernel.name()
                );
            }
        }
    }
    assert!(picked.len() > 1, "only {picked:?} is ever picked, so no border was crossed");
    Ok(())
}

/// A second tile or a second pass would decode all weights again.
pub fn up_to_128_rows_take_one_tile_on_an_h100() -> Outcome {
    let backend = described(nvidia());
    for (m, [n, k]) in (1..=128).flat_map(|m| [(m, [4096, 4096]), (m, [28672, 8192])]) {
        let problem = product(&*backend, usual(), [m, n, k]);
        let kernel = Choice::cheapest(backend.matmul_kernels(), as_planned(problem))?.kernel();
        assert!((m..m + 32).contains(&kernel.edges(&problem).m), "{problem} runs on {}", kernel.name());
        let sums = 4 * m * n * problem.weights.packing.segments;
        assert!(kernel.scratch_bytes(&problem) >= sums, "{problem} takes several passes");
    }
    Ok(())
}

/// Whatever the counts, the kernels that accept a problem are all of matrices, or all plain.
pub fn all_kernels_that_accept_a_problem_share_one_arithmetic() -> Outcome {
    fn families<P: Problem>(backend: &dyn Backend, problem: P) -> usize {
        let counted = [1, 17, 4096].map(|count| problem.with_bounds([count, 64 * count, 1]));
        let kernels =
            P::kernels(backend).iter().filter(|kernel| counted.iter().any(|p| kernel.cost(p).is_ok()));
        HashSet::<_>::from_iter(kernels.map(|kernel| kernel.name().contains("matrix"))).len()
    }
    for backend in [Hardware::apple(), Hardware::apple().plain(), nvidia()].map(described) {
        for precision in PRECISIONS {
            for smallest_scale in [-9, -60] {
                let mut problem = Matmul { precision, ..product(&*backend, usual(), [1, 4096, 4096]) };
                problem.weights.packing.magnitudes.smallest_scale = smallest_scale;
                assert_eq!(families(&*backend, problem), 1, "{problem}");
            }
            for size in [7, 128, 192, 256, 576] {
                let problem = Attention { precision, ..Attention::plain(DType::BF16, 8, 2, size) };
                assert_eq!(families(&*backend, problem), 1, "{problem}");
            }
        }
    }
    Ok(())
}
