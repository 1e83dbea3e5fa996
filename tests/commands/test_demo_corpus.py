from ernie_mt.commands import demo_corpus


def test_docstring_paragraph_with_control_character_is_excluded(tmp_path, monkeypatch):
    prose = "Return the bytes of the encoded object."
    escapes = [
        rf"The input is padded with {escape} to a multiple." for escape in (r"\0", r"\udc80")
    ]
    (tmp_path / "module.py").write_text('"""' + "\n\n".join([prose, *escapes]) + '"""')
    monkeypatch.setattr(demo_corpus.sysconfig, "get_path", lambda name: tmp_path)
    monkeypatch.setattr(demo_corpus, "topics", {})
    assert list(demo_corpus.iterate_python_documents()) == [prose]
