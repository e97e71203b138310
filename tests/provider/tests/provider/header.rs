//! `hnsdv.h`: that it is current, and that upstream's is a part of it.

use std::process::Command;
use std::{env, fs};

use hns_layout_tests::{Check, rdma_core};
use hns_test_support::{Run, workspace_root};

const HEADER: &str = "provider/include/infiniband/hnsdv.h";

#[test]
fn the_header_is_what_cbindgen_writes() {
    let root = workspace_root();
    let mut generated = Vec::new();
    cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap())
        .with_src(root.join("provider/src/abi/hnsdv.rs"))
        .with_src(root.join("provider/src/entry/hnsdv.rs"))
        .generate()
        .unwrap()
        .write(&mut generated);
    let generated = String::from_utf8(generated).unwrap();
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(root.join(HEADER), &generated).unwrap();
    }
    let committed = fs::read_to_string(root.join(HEADER)).unwrap();
    assert!(
        committed == generated,
        "run this test with UPDATE_HEADER=1 to get:\n{generated}"
    );
}

#[test]
fn upstreams_header_and_ours_agree_on_all_that_upstreams_has() {
    let facts: [(&str, u64); 15] = [
        ("sizeof(struct hnsdv_qp_init_attr)", 16),
        ("offsetof(struct hnsdv_qp_init_attr, create_flags)", 8),
        ("offsetof(struct hnsdv_qp_init_attr, congest_type)", 12),
        ("sizeof(struct hnsdv_context)", 24),
        ("offsetof(struct hnsdv_context, flags)", 8),
        ("offsetof(struct hnsdv_context, congest_type)", 16),
        ("HNSDV_QP_CREATE_ENABLE_DCQCN", 1),
        ("HNSDV_QP_CREATE_ENABLE_LDCP", 2),
        ("HNSDV_QP_CREATE_ENABLE_HC3", 4),
        ("HNSDV_QP_CREATE_ENABLE_DIP", 8),
        ("HNSDV_QP_INIT_ATTR_MASK_QP_CONGEST_TYPE", 2),
        ("HNSDV_CONTEXT_MASK_CONGEST_TYPE", 1),
        (
            "__builtin_types_compatible_p(typeof(hnsdv_is_supported), bool(struct ibv_device *))",
            1,
        ),
        (
            "__builtin_types_compatible_p(typeof(hnsdv_query_device), int(struct ibv_context *, struct hnsdv_context *))",
            1,
        ),
        (
            "__builtin_types_compatible_p(typeof(hnsdv_create_qp), struct ibv_qp *(struct ibv_context *, struct ibv_qp_init_attr_ex *, struct hnsdv_qp_init_attr *))",
            1,
        ),
    ];
    for header in [
        rdma_core().join("providers/hns/hnsdv.h"),
        workspace_root().join(HEADER),
    ] {
        let mut check = Check::including(&[header]);
        facts
            .iter()
            .for_each(|&(expression, value)| check.equal(expression, value));
        check.confirm();
    }
}

#[test]
fn the_header_compiles_alone_without_a_warning() {
    let strict = [
        "-std=gnu99",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-fsyntax-only",
        "-xc",
    ];
    Command::new("cc")
        .args(strict)
        .arg(workspace_root().join(HEADER))
        .run()
        .success();
}
