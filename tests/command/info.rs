//! `farside info`, and the reference page that comes from the same table.

use super::*;

#[test]
fn info_says_why_there_is_no_gpu_and_what_is_set() {
    let text = tree::succeed(farside("info").env("ROCSHMEM_HEAP_SIZE", " 2 GiB\r"));
    for fact in ["host memory: FARSIDE_GPU is none", "= 2 GiB (set by ROCSHMEM_HEAP_SIZE)", "lib/libfarside.so"] {
        assert!(text.contains(fact), "{fact} is not in {text}");
    }
}

#[test]
fn info_keeps_the_token_to_itself() {
    assert!(!tree::succeed(farside("info").env("FARSIDE_TOKEN", "sesame")).contains("sesame"));
}

#[test]
fn info_gives_the_address_for_tcp_and_fails_on_an_interface_or_network_that_is_not_there() {
    let text = tree::succeed(farside("info").env("FARSIDE_SOCKET_IFNAME", "lo"));
    assert!(text.contains("127.0.0.1, which FARSIDE_SOCKET_IFNAME chooses"), "{text}");
    assert_fails(farside("info").env("FARSIDE_SOCKET_IFNAME", "eht0"), 1, &["IFNAME=eht0", "lo (127.0.0.1)"]);
    assert_fails(farside("info").env("NCCL_NET", "Sockets"), 1, &["NCCL_NET=Sockets", "set it to Socket or IB"]);
}

#[test]
fn info_fails_on_a_plugin_that_is_named_and_absent() {
    for kind in ["TUNER", "PROFILER"] {
        let variable = format!("NCCL_{kind}_PLUGIN");
        assert_fails(farside("info").env(&variable, "absent"), 1, &[&variable, "-absent.so"]);
    }
}

#[test]
fn a_configuration_file_is_read_in_any_encoding_with_a_mark() {
    let (file, text) = (tempfile::NamedTempFile::new().unwrap(), "\u{feff}FARSIDE_HEAP_SIZE=3G\r\n");
    for bytes in [text.into(), text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()] {
        std::fs::write(&file, bytes).unwrap();
        assert!(tree::succeed(farside("info").env("NCCL_CONF_FILE", file.path())).contains("= 3G (set by"));
    }
}

#[test]
fn info_fails_on_a_setting_that_does_not_parse() {
    assert_fails(farside("info").env("FARSIDE_HEAP_SIZE", "lots"), 1, &["FARSIDE_HEAP_SIZE", "a size such as"]);
}

#[test]
fn the_settings_page_is_current() {
    let page = std::fs::read_to_string(tree::repository().join("docs/settings.md")).unwrap();
    assert!(page == tree::succeed(&mut farside("info --markdown")), "run `make docs`");
}
