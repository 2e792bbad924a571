import numpy as np
import pytest

from tercel import drawing


def render_labeled_box(text):
    image = np.zeros((60, 200, 3), np.uint8)
    return drawing.draw_boxes(image, np.array([[5, 30, 50, 55]]), np.array([0]), [text]).tobytes()


def test_distinct_names_render_differently_in_any_script():
    names = ["猫", "狗", "고양이", "é", "ü", "$x$", "<b>", "", "a\nb", "\udcff"]
    assert len(set(map(render_labeled_box, names))) == len(names)


def test_chinese_is_drawn_in_an_installed_font():
    if not any("CJK" in path.name for path in drawing._list_installed_fonts()):
        pytest.skip("requires the Noto CJK fonts")
    assert 55 < drawing.render_text("红细胞", 20).width < 70  # three square glyphs


def test_characters_without_a_glyph_are_escaped(monkeypatch):
    monkeypatch.setattr(drawing, "_list_installed_fonts", list)
    assert render_labeled_box("鸟") == render_labeled_box("\\u9e1f")


@pytest.mark.parametrize(("side", "line_width"), [(30, 2), (1500, 10)])
def test_line_width_and_font_size_scale_with_box_size(side, line_width):
    box = np.array([[500, 500, 500 + side, 500 + side]])
    is_drawn = np.asarray(drawing.draw_boxes(np.zeros((3000, 4000, 3), np.uint8), box, np.array([0]), ["car"])).any(2)
    assert is_drawn[500 + side // 2].sum() == 2 * line_width
    assert 5 < is_drawn[:500].any(1).sum() < side


def test_the_last_of_256_classes_is_distinct_from_void():
    image = drawing.label_map_to_image(np.array([[0, 255, -1]]), range(256), [(0, 0, 0)] * 256)
    assert np.array(image).tolist() == [[0, 255, 65535]]
