//! The harness can fail: it passes a sound back end, and catches each fault that is planted in it.

mod borrowed;
mod device;
mod kernels;

use flatmul::{DType, ErrorKind, Mask, Matmul, Stored, View};
use flatmul_core::problem::Attention;
use flatmul_harness::check::{self, Depth, Options, Report};
use flatmul_harness::time::{self, AttentionBench, MatmulBench, MatmulShape, Staging};

/// Names each fault, with a filter under which a light run must fail, and words from that failure.
macro_rules! faults {
    ($($fault:ident: $filter:literal, $words:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        enum Fault {
            $($fault),*
        }

        #[allow(non_snake_case)]
        mod catches {
            $(#[test]
            fn $fault() {
                let report = super::run(Some(super::Fault::$fault), $filter);
                let failures: Vec<_> = report.failures().collect();
                assert!(failures.iter().any(|failure| failure.contains($words)), "{failures:#?}");
            })*
        }
    };
}

faults! {
    ScaleStrideIsDoubled: "matmul-edges", "elements are wrong";
    TransposedWeightsAreAddressedByRows: "matmul-edges", "transposed";
    OneScaleIsWrong: "matmul-edges", "elements are wrong";
    LastGroupIsMissed: "matmul-edges", "elements are wrong";
    TailOfNIsDropped: "matmul-edges", "is NaN";
    RowsHaveNoBound: "matmul-edges", "stray write";
    SiblingStartsOnATile: "matmul-edges", "between siblings";
    OutputStrideIsIgnored: "matmul-edges", "stray write";
    BiasIsDropped: "matmul-edges", " bias";
    ReadsPastK: "matmul-edges", "is NaN";
    ScratchIsTakenForZero: "matmul-edges", "is NaN";
    ScratchIsOverrun: "matmul-edges", "in the scratch: a stray write";
    InputsPassThroughF16: "matmul-edges", "Extreme";
    ExactIsNot: "matmul-edges", "elements are wrong";
    SplitFollowsRows: "matmul-rows", "bits differ";
    KernelsSplitDifferently: "matmul-edges", "bits differ";
    OutputsShareTheirColumns: "matmul-edges", "separate outputs";
    ExpertIsTheFirst: "matmul-experts", "with its expert alone";
    KernelAcceptsNothing: "product16", "accepts no problem";
    LoadsBeforeTheWait: "chain", "with a wait after every call";
    PackingLosesABit: "prepare", "changed";
    LiveLengthIsTheHeadStride: "attention-edges", "is NaN";
    AllHeadsReadTheFirst: "attention-edges", "elements are wrong";
    CausalCornerIsTopLeft: "faults", "one query sees every key";
    LastPartitionIsDropped: "attention-queries", "elements are wrong";
    EmptyRowIsNan: "faults", "queries that see no key";
    BitsFollowQueries: "attention-edges", "bits differ";
    SinksAreDropped: "attention-edges", "sinks: true";
    WindowIsOneTooWide: "attention-edges", "window";
    FirstPositionIsIgnored: "attention-edges", "Ring";
    TreeIsAChain: "attention-edges", "mask tree";
    CapIsIgnored: "attention-edges", "soft cap";
    ScaleIsIgnored: "vectors", "attention/";
    CodesAreOffByOne: "vectors", "qmm/";
    EpsilonIsDropped: "layers", "Norm";
    RopePairsHalves: "layers", "Adjacent";
    BranchIsNeverTaken: "functions", "elements are wrong";
    BadIndexIsSilent: "lookup", "did not set the status word";
    LookupReachesASibling: "lookup", "elements are wrong";
}

fn run(fault: Option<Fault>, filter: &str) -> Report {
    let options = Options { filter: filter.into(), depth: Depth::Light };
    check::run(&device::open(fault), &options, &|_, _| ()).unwrap()
}

#[test]
fn a_sound_back_end_passes_with_every_kernel_run() {
    let report = run(None, ",stress");
    assert_eq!(report.failures().collect::<Vec<_>>(), [""; 0]);
    let lines: Vec<_> = report.lines.iter().map(|line| &*line.kernel).collect();
    assert_eq!(lines[..6], ["product4", "product16", "attend4", "attend16", "rowwise1", "gather1"]);
}

#[test]
fn stress_catches_a_fault_that_shows_only_in_unbroken_runs() {
    let report = run(Some(Fault::LoadsBeforeTheWait), "stress");
    assert!(report.failures().any(|failure| failure.contains("bits differ")), "{report:#?}");
}

#[test]
fn a_filter_that_matches_nothing_is_an_error() {
    let options = Options { filter: "nonesuch".into(), depth: Depth::Light };
    let error = check::run(&device::open(None), &options, &|_, _| ()).unwrap_err();
    assert!(error.to_string().contains("`nonesuch`"), "{error}");
}

#[test]
fn a_bench_gives_no_time_for_a_wrong_product() {
    let time = |fault| {
        let (device, format) = (device::open(fault), "affine4-g64".parse()?);
        let mut bench = MatmulBench::new(&device, MatmulShape::new(format, DType::BF16, 512, 11), 3)?;
        bench.time(&time::planned(&device, bench.problem(3, Some(4)))?)
    };
    let timing = time(None).unwrap();
    assert!(timing.micros > 0.0 && timing.kernel == "product4", "{timing:?}");
    assert!(time(Some(Fault::TailOfNIsDropped)).unwrap_err().to_string().contains("wrong result"));
}

#[test]
fn a_bench_gives_no_time_for_wrong_attention() {
    let time = |fault| {
        let (device, plain) = (device::open(fault), Attention::plain(DType::F32, 2, 1, 64));
        let problem = Attention { queries: 2, keys: 400, mask: Mask::Causal, ..plain };
        AttentionBench::new(&device, problem, Staging::default())?
            .time(2, &time::named(&device, problem, "attend16")?)
    };
    assert_eq!(time(None).unwrap().kernel, "attend16");
    assert!(time(Some(Fault::LastPartitionIsDropped)).unwrap_err().to_string().contains("wrong result"));
}

#[test]
fn a_gpu_refuses_memory_that_is_not_its_own() -> flatmul::Result<()> {
    let (device, other, ones) = (device::open(None), device::open(None), [1f32; 4]);
    let host = View::from_slice(&ones, &[1, 4])?;
    let operation = Matmul::new(&device.prepare(&Stored::dense(host)?)?, DType::F32);
    assert_eq!(other.plan(operation.clone()).unwrap_err().kind(), ErrorKind::Placement);
    let (plan, mut y) = (device.plan(operation)?, device.zeros(DType::F32, &[1, 1])?);
    for x in [host, other.upload(host)?.view()] {
        assert_eq!(plan.run(x, y.view_mut()).unwrap_err().kind(), ErrorKind::Placement);
    }
    plan.run(device.upload(host)?.view(), y.view_mut())?;
    assert_eq!(y.view().to_vec::<f32>()?, [4.0]);
    Ok(())
}
