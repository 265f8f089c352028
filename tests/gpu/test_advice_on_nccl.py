from support import mistakes


@mistakes.every_mistake
def test_the_advice_names_the_cause_and_following_it_mends_the_cell(pair, mistake, tmp_path):
    mistakes.check_mistake(pair, mistake, tmp_path)
