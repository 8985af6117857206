//! Finding prepared weights again in memory that their owner has moved, copied or shared.

use flatmul_core::format::Global;
use flatmul_core::packing::Magnitudes;
use flatmul_core::{Encoding, Packing, Result, ensure, error};
use serde_json::{Value, json};

use crate::{Buffer, Device, Weights, order};

/// Layouts may change in any release.
const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// The release, the kind of back end, the encoding, K, the segments, the magnitudes, the siblings and the orders. A sibling is
/// its rows, and the bits of MLX's global scale or of a global factor.
type Fields = (
    String,
    String,
    String,
    usize,
    usize,
    [i32; 3],
    Vec<(usize, Option<u32>, Option<u32>)>,
    Vec<Option<Vec<u32>>>,
);

/// Devices of one kind share their layout.
fn kind(device: &Device) -> String {
    device.id().to_string().split(':').take(1).collect()
}

impl Weights {
    /// All about these weights but their bytes, as text for [`Device::reopen`]. It takes under 512 bytes, and 32 more for each
    /// sibling and 9 for each column of an order. One sibling of several has no description.
    pub fn description(&self) -> Result<String> {
        let Packing { encoding, rows, columns, magnitudes, segments } = self.part.packing;
        ensure!(self.rows() == rows, Unsupported, "describe all the siblings that were prepared together");
        let siblings = Vec::from_iter(self.siblings.iter().map(|sibling| match sibling.global {
            Global::None => json!([sibling.rows, null, null]),
            Global::Largest(largest) => json!([sibling.rows, largest.to_bits(), null]),
            Global::Factor(factor) => json!([sibling.rows, null, factor.to_bits()]),
        }));
        let Magnitudes { weights, largest_scale, smallest_scale } = magnitudes;
        let (encoding, magnitudes) = (format!("{encoding:?}"), [weights, largest_scale, smallest_scale]);
        let orders = self.order.as_ref().map_or(vec![None], |order| order.orders());
        let fields: Value =
            json!([RELEASE, kind(self.device()), encoding, columns, segments, magnitudes, siblings, orders]);
        Ok(fields.to_string())
    }
}

impl Device {
    /// The weights whose bytes lie at the start of `buffer`, as [`Self::prepare_in`] left them here or on a device of the same
    /// model. Nothing is read or written. `description` is their [`Weights::description`], of this release.
    pub fn reopen(&self, description: &str, mut buffer: Buffer) -> Result<Weights> {
        let damaged = || error!(Argument, "reopen: this is no description of prepared weights");
        let (release, made_on, encoding, columns, segments, magnitudes, siblings, orders): Fields =
            serde_json::from_str(description).map_err(|_| damaged())?;
        let own = kind(self);
        ensure!(
            release == RELEASE && made_on == own,
            Placement,
            "reopen: the weights were prepared by flatmul {release} for {made_on}, and this is {RELEASE} on {own}"
        );
        let encoding =
            Encoding::all().into_iter().find(|own| format!("{own:?}") == encoding).ok_or_else(damaged)?;
        let rows = siblings.iter().fold(0, |rows: usize, sibling| rows.saturating_add(sibling.0));
        siblings.iter().try_for_each(|sibling| encoding.check_shape(sibling.0, columns))?;
        encoding.check_shape(rows, columns)?;
        let is_counted = !siblings.is_empty() && [1, siblings.len()].contains(&orders.len());
        if !is_counted || magnitudes.iter().any(|power| !(-149..=129).contains(power)) {
            return Err(damaged());
        }
        ensure!(
            segments == self.backend().segments(encoding, rows, columns),
            Placement,
            "reopen: the weights were prepared for another model of device than {}",
            self.name()
        );
        let [weights, largest_scale, smallest_scale] = magnitudes;
        let magnitudes = Magnitudes { weights, largest_scale, smallest_scale };
        let packing = Packing { encoding, rows, columns, magnitudes, segments };
        self.room_for(&packing, &mut buffer)?;
        let siblings = siblings.into_iter().map(|(rows, largest, factor)| match (largest, factor) {
            (Some(largest), _) => (rows, Global::Largest(f32::from_bits(largest))),
            (_, Some(factor)) => (rows, Global::Factor(f32::from_bits(factor))),
            _ => (rows, Global::None),
        });
        let orders =
            orders.into_iter().map(|order| order.map_or(Ok(None), |order| order::checked(&order, columns)));
        self.weights_in(buffer, packing, siblings, &orders.collect::<Result<Vec<_>>>()?)
    }
}
