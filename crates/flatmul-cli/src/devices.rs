//! `flatmul devices`.

use anyhow::Result;
use flatmul::DeviceId;
use serde_json::json;

use crate::common::Common;

pub fn run(common: &Common) -> Result<()> {
    for id in DeviceId::candidates() {
        let opened = common.builder(id).open().map(|device| device.name()).map_err(|error| error.to_string());
        let (name, reason) = (opened.as_ref().ok(), opened.as_ref().err());
        let object =
            json!({ "device": id.to_string(), "usable": opened.is_ok(), "name": name, "reason": reason });
        let (Ok(text) | Err(text)) = &opened;
        common.print(&object, format_args!("{id:<8}{text}"))?;
    }
    Ok(())
}
